"""The metadata of tuned questions, and the keys that match a request's questions to them."""

import hashlib
import json
import reprlib
import threading
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from operator import not_
from os.path import commonprefix
from typing import Any, Literal

from cachetools import LRUCache, cached
from pydantic import BaseModel, ConfigDict, Field

from compass.contract.request import Question
from compass.errors import UsageError

_MAX_EXCERPT_CHARS = 40


class Measured(BaseModel):
    """The metrics that `tune` measured for one question, on held-out cases."""

    model_config = ConfigDict(frozen=True)

    n_labels: int
    labelled_by: Literal["people", "model"] = "people"
    """With `model`, every accuracy here is agreement with that model."""
    accuracy: float
    calibration_error: float
    threshold: float | None = None
    """Answers with at least this `sureness` reach `threshold_accuracy`."""
    threshold_accuracy: float | None = None
    # An unset field of format 3 is not serialized, so that earlier versions keep their digests.
    error_budget: float | None = Field(default=None, exclude_if=not_)
    """In a cascade, `threshold` certifies this fraction of all requests, and no accuracy."""


class TunedQuestion(BaseModel):
    """A server omits `id` and `question` unless the version's entry sets `show_questions`.

    A head from a format 1 directory has only its `key` and `method`.
    """

    model_config = ConfigDict(frozen=True)

    key: str
    """The question's `compute_wording_key`, or in format 1 its exact `fingerprint`."""
    outline: str | None = None
    """Its `compute_outline_key`."""
    slot: str | None = None
    """Its `compute_slot_key`."""
    id: str | None = None
    question: Question | None = None
    method: str = ""
    measured: Measured | None = None
    has_gate: bool = Field(default=False, exclude_if=not_)
    """Whether a state must also be in distribution to clear the threshold."""


@cached(LRUCache(4096), key=lambda question: question.fingerprint, lock=threading.Lock())
def compute_wording_key(question: Question) -> str:
    """Hash the question, ignoring differences in whitespace, Unicode form and key order."""
    options = [(key, _normalize_text(description)) for key, description in question.options]
    return _hash_json(["wording", question.type, _normalize_text(question.instructions), options])


def compute_outline_key(question_id: str, question: Question) -> str:
    """Hash the id, the type and the option keys, ignoring instructions and descriptions."""
    return _hash_json(["outline", question_id, question.type, [o.key for o in question.options]])


def compute_slot_key(question_id: str, question: Question) -> str:
    """Hash the id and the type, ignoring instructions and options."""
    return _hash_json(["slot", question_id, question.type])


def find_by_question[T](by_key: Mapping[str, T], question: Question) -> T | None:
    """Look up `question` in a mapping whose keys are those of `TunedQuestion.key`."""
    if not by_key:
        return None
    return by_key.get(compute_wording_key(question)) or by_key.get(question.fingerprint)


def find_tuned_question(tuned: Iterable[TunedQuestion], question: Question) -> TunedQuestion | None:
    return find_by_question({entry.key: entry for entry in tuned}, question)


def check_wording(tuned: Sequence[TunedQuestion], questions: Mapping[str, Question]) -> None:
    """Reject a near match: a question with a tuned one's id and type that no head would answer."""
    if not tuned:
        return
    by_outline = {entry.outline: entry for entry in tuned}
    by_slot = {entry.slot: entry for entry in tuned}
    for name, question in questions.items():
        reworded = by_outline.get(compute_outline_key(name, question))
        entry = reworded or by_slot.get(compute_slot_key(name, question))
        if entry and not find_tuned_question(tuned, question):
            reason = "it is reworded" if reworded else "its options differ"
            if entry.question:
                reason = _describe_difference(entry.question, question)
            raise UsageError(
                f"The question {reprlib.repr(name)} is not worded as it was tuned, so its head "
                f"would not answer: {reason}. Restore the wording, or pass `allow_untuned=True`."
            )


def _describe_difference(tuned: Question, question: Question) -> str:
    """Describe the first difference between two questions of the same type."""
    tuned_keys, keys = ({key for key, _ in q.options} for q in (tuned, question))
    if changed := tuned_keys ^ keys:
        key = min(changed)
        return f"its option {reprlib.repr(key)} was {'added' if key in keys else 'removed'}"
    parts = [("its instructions", tuned.instructions, question.instructions)]
    for (key, expected), (_, actual) in zip(tuned.options, question.options, strict=True):
        parts.append((f"its option {reprlib.repr(key)}", expected, actual))
    for location, *contents in parts:
        values = map(_normalize_text, contents)
        texts = [json.dumps(value, ensure_ascii=False, sort_keys=True) for value in values]
        if texts[0] != texts[1]:
            word_start = commonprefix(texts).rfind(" ") + 1
            old, new = (text[word_start:].strip('"')[:_MAX_EXCERPT_CHARS] for text in texts)
            return f"{location} had {old!r} where there is now {new!r}"
    return "it is reworded"


def _normalize_text(content: Any, is_nested: bool = False) -> Any:
    if isinstance(content, str):
        return " ".join(unicodedata.normalize("NFC", content).split())
    if isinstance(content, dict):
        return {key: _normalize_text(value, is_nested=True) for key, value in content.items()}
    if isinstance(content, list):
        return [_normalize_text(item, is_nested=True) for item in content]
    return "" if content is None and not is_nested else content


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
