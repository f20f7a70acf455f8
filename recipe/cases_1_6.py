"""Select the choices on which the constants of compass-1.6.0 are fitted.

The mix has few long lists, so some of its choices are given every option of their task.
"""

import json
import random
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from compass.contract.request import Choice, Content, Option
from compass.runtime.shortlist import is_catch_all
from recipe import cases_1_0
from recipe.generate import generate_cases, read_jsonl
from recipe.sampler import CaseDict

LONG_COUNTS = {
    "bitext_intent": 40,
    "goemotions_emotion": 30,
    "hwu64_intent": 50,
    "legalbench_contracts": 50,
    "wands_queries": 50,
}
SHORT_COUNTS = {"argkp": 15, "cebab_reviews": 25, "goemotions_emotion": 20, "snips": 15}
GENERATED_COUNTS = {"negation": 15, "grounding": 12, "no_fit": 10, "intents": 10}
_COARSE_QUESTION_IDS = {"team", "topic", "route"}  # their options are groups of intents


class LabelledChoice(NamedTuple):
    task: str
    state: Content
    question: Choice
    label_index: int


def select_choices(mix_path: Path) -> dict[str, list[LabelledChoice]]:
    """Return the `short` and `long` lists. Cases that compass-1.0.0 never saw are preferred."""
    lines = cases_1_0.select_cases(mix_path)
    cases = {name: list(map(json.loads, group)) for name, group in lines.items()}
    seen_ids = {case["id"] for name in cases_1_0.ROUNDS for case in cases[name]}
    mix = read_jsonl(mix_path)
    random.Random(0).shuffle(mix)
    by_task = defaultdict(list)
    for case in sorted(mix, key=lambda case: case["id"] in seen_ids):
        by_task[case["task"]] += _list_choices([case])
    short = _list_choices(cases["calibration"])
    for task, count in SHORT_COUNTS.items():
        short += [choice for choice in by_task[task] if choice not in short][:count]
    for task, count in GENERATED_COUNTS.items():
        short += _list_choices(generate_cases(task, count, "similarity"))
    long = [c for task, count in LONG_COUNTS.items() for c in _add_options(by_task[task], count)]
    return {"short": short, "long": long}


def _list_choices(cases: list[CaseDict]) -> list[LabelledChoice]:
    choices = []
    for case in cases:
        for name, fields in case["questions"].items():
            label = case["labels"][name]
            if fields["type"] == "choice" and isinstance(label, str):
                task = case["task"] + ("_group" if name in _COARSE_QUESTION_IDS else "")
                index = sorted(fields["criteria"]).index(label)
                choices.append(LabelledChoice(task, case["state"], Choice(**fields), index))
    return choices


def _add_options(choices: list[LabelledChoice], count: int) -> list[LabelledChoice]:
    """Give `count` choices all the options of their task, with descriptions in every third."""
    choices = [choice for choice in choices if not choice.task.endswith("_group")]
    descriptions: dict[str, Content | None] = {}
    for option in (option for choice in choices for option in choice.question.options):
        if not is_catch_all(option):
            key = _normalize_key(option)
            descriptions[key] = descriptions.get(key) or option.description
    results: list[LabelledChoice] = []
    for task, state, question, index in choices:
        if (label := _normalize_key(question.options[index])) in descriptions:
            criteria = descriptions if len(results) % 3 == 0 else dict.fromkeys(descriptions)
            widened = Choice(type="choice", instructions=question.instructions, criteria=criteria)
            results.append(LabelledChoice(task, state, widened, sorted(criteria).index(label)))
    return results[:count]


def _normalize_key(option: Option) -> str:
    return "_".join(option.key.lower().replace("&", " ").replace("_", " ").split())
