"""Write evaluation cases whose questions have backticked paths. No rule was fitted on them.

    python -m recipe.path_cases DIRECTORY OUTPUT.jsonl

DIRECTORY has sms_spam.jsonl, bank_flags.jsonl and banking10.jsonl. Their cases are packed four to
a state, and each is also written alone. The other tasks need more than the item that they name.
"""

import random
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import batched, cycle, product
from pathlib import Path
from typing import Any

from recipe.generate import read_jsonl, write_jsonl
from recipe.sampler import CaseDict

type Labelled = tuple[dict[str, Any], Any]

CASE_COUNTS = {"sms_spam": 64, "bank_flags": 64, "banking10": 24}
_SUBJECT = re.compile(r"this text message|this customer|the writer|\bit\b")
_REPLIES = (
    "Yes, please.",
    "That would be very kind of you.",
    "I would be glad to take you up on it.",
)


def build_case(task: str, state: Any, pairs: Sequence[Labelled]) -> CaseDict:
    questions, labels = (dict(zip("abcd", part, strict=False)) for part in zip(*pairs, strict=True))
    return {"task": task, "state": state, "questions": questions, "labels": labels}


def build_noul(instructions: str, label: bool) -> Labelled:
    return {"type": "noul", "instructions": instructions}, label


def pack_cases(task: str, cases: list[CaseDict]) -> Iterator[CaseDict]:
    """One question of each case is used. Where a case has several, half of the labels are true."""
    for layout, group in zip(cycle(range(4)), batched(cases, 4, strict=True)):
        state, path = _pack_texts([case["state"] for case in group], layout)
        pairs = []
        for index, case in enumerate(group):
            labels, is_true = case["labels"], (index + layout) % 2 == 0
            names = [name for name in labels if labels[name] is is_true] or list(labels)
            name = random.Random(case["id"]).choice(names)
            question = case["questions"][name]
            yield build_case(f"{task} alone", case["state"], [(question, labels[name])])
            instructions = _SUBJECT.sub(f"`{path.format(index)}`", question["instructions"], 1)
            pairs.append((question | {"instructions": instructions}, labels[name]))
        yield build_case(f"{task} packed", state, pairs)


def _pack_texts(texts: list[str], layout: int) -> tuple[Any, str]:
    """Return a state, and the template of its paths."""
    records = [{"id": 500 + index, "body": text} for index, text in enumerate(texts)]
    layouts: list[tuple[Any, str]] = [
        ({"texts": texts}, "texts[{}]"),
        ({"queue": {"tickets": records, "region": "north"}}, "queue.tickets[{}].body"),
        ({f"item_{index}": text for index, text in enumerate(texts)}, "item_{}"),
        ({"messages": [{"from": "customer", "text": text} for text in texts]}, "messages[{}].text"),
    ]
    return layouts[layout]


def generate_dependent_cases(intents: list[CaseDict]) -> Iterator[CaseDict]:
    """`intents` are cases of banking10. A program computes each label."""
    rng, descriptions = random.Random(0), intents[0]["questions"]["intent"]["criteria"]
    for _ in range(6):
        keys = rng.sample(sorted(descriptions), 2) * 2
        rng.shuffle(keys)
        by_key = {
            k: rng.sample([c for c in intents if c["labels"]["intent"] == k], 2) for k in keys
        }
        texts = [by_key[key].pop()["state"] for key in keys]
        pairs = [
            build_noul(f"Is `notes[{i}]` about `topic`?", keys[i] == keys[0]) for i in range(4)
        ]
        yield build_case("other fields", {"notes": texts, "topic": descriptions[keys[0]]}, pairs)
        totals = rng.sample(range(10, 99), 4)
        limit = sum(sorted(totals)[1:3]) // 2
        text = "Is `orders[{}].total` over the limit?"
        pairs = [build_noul(text.format(i), total > limit) for i, total in enumerate(totals)]
        state = {"limit": limit, "orders": [{"total": total} for total in totals]}
        yield build_case("other fields", state, pairs)
        text = "Are `notes[{}]` and `notes[{}]` about the same problem?"
        indices = [(0, 1), (0, 2), (0, 3), (1, 2)]
        pairs = [build_noul(text.format(i, j), keys[i] == keys[j]) for i, j in indices]
        yield build_case("other items", {"notes": texts}, pairs)
        text = "Has someone raised the problem in `notes[{}]` before?"
        pairs = [build_noul(text.format(i), keys[i] in keys[:i]) for i in (1, 2)]
        yield build_case("other items", {"notes": texts}, pairs)
    offers = ("refund", "replacement", "voucher")
    for (index, offer), reply in product(enumerate(offers), _REPLIES):
        turns = ["The lamp arrived with a cracked base.", f"Would you like a {offer}?", reply]
        chat = [{"from": s, "text": t} for s, t in zip(cycle(["customer", "agent"]), turns)]
        text = "In `chat[2].text`, does the customer want a {}?"
        pairs = [
            build_noul(text.format(noun), noun == offer) for noun in (offer, offers[index - 1])
        ]
        yield build_case("previous turn", {"chat": chat}, pairs)


def main(directory: Path, output_path: Path) -> None:
    sets = {task: read_jsonl(directory / f"{task}.jsonl") for task in CASE_COUNTS}
    cases = [c for task, n in CASE_COUNTS.items() for c in pack_cases(task, sets[task][:n])]
    write_jsonl(output_path, [*cases, *generate_dependent_cases(sets["banking10"])])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
