"""Sends every case to one model once, and records its predictions."""

import json
import random
import threading
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache, cached

from compass.contract.listing import FallbackInfo
from compass.contract.request import Content, Question, format_content
from compass.contract.response import Answer, Response, check_probability_sum, get_distribution
from compass.contract.tuned import TunedQuestion
from compass.data.labels.case import Case
from compass.deciders.base import Decider
from compass.errors import CompassError
from compass.progress import ProgressCallback, ignore_progress

TIMED_PER_TASK = 100
_MAX_LEVEL_CHARS = 60


@dataclass(frozen=True)
class Prediction:
    """One model's answer to one labelled question."""

    case: Case
    state_key: int
    """Equal for answers about the same state."""
    question_id: str
    probabilities: list[float]
    verdict: int
    """An index into the question's options, as `label` is."""
    sureness: float
    clears_threshold: bool = False
    escalated: bool = False

    @property
    def question(self) -> Question:
        return self.case.request.questions[self.question_id]

    @property
    def label(self) -> int:
        return self.case.labels[self.question_id]

    @property
    def is_correct(self) -> bool:
        return self.verdict == self.label

    def get_option_key(self, index: int) -> str:
        return get_option_keys(self.question)[index]

    def format_option(self, index: int) -> str:
        """Return the option's key, followed by its text if it is a score's level."""
        key, description = self.question.options[index]
        if self.question.type != "score":
            return key
        return f"{key} · {truncate_content(description, _MAX_LEVEL_CHARS)}"


@dataclass(frozen=True)
class CaseResult:
    """A case has an answer to each of its questions, or else an error and none."""

    case: Case
    answers: list[Prediction] = field(default_factory=list)
    error: str | None = None
    seconds: float | None = None
    """Only for a case that was sent alone, and answered."""
    input_tokens: int = 0
    max_overcounted_tokens: int = 0
    """A case that was answered in two requests has its state twice in `input_tokens`."""
    fallback_tokens: int = 0

    @property
    def escalated_ids(self) -> set[str]:
        return {answer.question_id for answer in self.answers if answer.escalated}


@dataclass(frozen=True)
class ModelRun:
    name: str
    source: str
    case_results: list[CaseResult]
    """One for each case, in the cases' order: ids need not be unique."""
    tuned: list[TunedQuestion]
    fallback: FallbackInfo | None = None
    """Of a cascade."""
    fallback_run: ModelRun | None = None
    """A cascade's fallback alone, on the same cases."""


@cached(LRUCache(4096), key=lambda question: question.fingerprint, lock=threading.Lock())
def get_option_keys(question: Question) -> tuple[str, ...]:
    """`question.options` builds a sorted list on each call, which is too slow for every answer."""
    return tuple(option.key for option in question.options)


def truncate_content(content: Content | None, max_chars: int) -> str:
    text = format_content(content)
    return text if len(text) <= max_chars else text[: max_chars - 1] + "…"


def collect_answers(case_results: Iterable[CaseResult]) -> list[Prediction]:
    return [answer for case_result in case_results for answer in case_result.answers]


def run_model(
    decider: Decider,
    source: str,
    cases: Sequence[Case],
    progress: ProgressCallback = ignore_progress,
    untimed_indices: Container[int] = (),
) -> ModelRun:
    # A request's latency cannot be told from a shared batch, and a case that was sent twice would
    # meet a warm cache. So a sample is sent one at a time and timed, and only the rest is batched.
    sample = _sample_timed_cases(cases, untimed_indices)
    timed_indices, rest = sorted(sample), [i for i in range(len(cases)) if i not in sample]
    case_results: dict[int, CaseResult] = {}

    def record_result(index: int, result: Response | CompassError, seconds: float | None) -> None:
        case_results[index] = _build_case_result(cases[index], result, seconds)
        progress(decider.name, len(case_results), len(cases))

    for index in timed_indices:
        start_time = time.perf_counter()
        [result] = decider.answer_each([cases[index].request])
        # The first case pays for the connection or for cold code, so its time is not kept.
        record_result(index, result, time.perf_counter() - start_time if case_results else None)
    results = decider.answer_each(cases[index].request for index in rest)
    for index, result in zip(rest, results, strict=True):
        record_result(index, result, None)
    ordered_results = [case_results[index] for index in range(len(cases))]
    return ModelRun(decider.name, source, ordered_results, decider.tuned)


def compute_state_key(case: Case) -> int:
    return hash(json.dumps(case.request.state, sort_keys=True))


def _sample_timed_cases(cases: Sequence[Case], untimed_indices: Container[int]) -> set[int]:
    indices_by_task = defaultdict(list)
    for index, case in enumerate(cases):
        if index not in untimed_indices:
            indices_by_task[case.task].append(index)
    rng, sample = random.Random(0), set()
    for indices in indices_by_task.values():
        sample.update(rng.sample(indices, min(len(indices), TIMED_PER_TASK)))
    return sample


def _build_case_result(
    case: Case, result: Response | CompassError, seconds: float | None
) -> CaseResult:
    if isinstance(result, CompassError):
        return CaseResult(case, error=str(result))
    state_key = compute_state_key(case)
    answers = []
    try:
        for name in case.labels:
            answer = result.answers[name]
            verdict, row = read_answer(name, case.request.questions[name], answer)
            fields = answer.sureness, answer.clears_threshold, answer.escalated
            answers.append(Prediction(case, state_key, name, row, verdict, *fields))
    except CompassError as error:
        return CaseResult(case, error=str(error))
    return CaseResult(
        case,
        answers,
        seconds=seconds,
        input_tokens=result.usage.input_tokens,
        fallback_tokens=result.usage.fallback_tokens,
    )


def read_answer(name: str, question: Question, answer: Answer) -> tuple[int, list[float]]:
    """Return the index of the answer's verdict, and each option's probability.

    The verdict is the answer's own, since rounding can make a tie that the server did not have.
    """
    probabilities = get_distribution(question, answer)
    check_probability_sum(name, probabilities)
    if answer.type == "noul":
        return 0 if answer.verdict else 1, probabilities
    return get_option_keys(question).index(str(answer.verdict)), probabilities
