"""A labelled case: a request, and the labels of some of its questions."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from compass.contract.request import Content, Request


@dataclass(frozen=True)
class Case:
    id: str
    task: str
    request: Request
    """It holds the labelled questions only, unless it was read with `keep_unlabelled`."""
    labels: dict[str, int]
    """By question id, an index into that question's `options`."""
    soft: dict[str, list[float]] = field(default_factory=dict)
    """For each label from a model, not a human: its probabilities, in the options' order.

    `labels` then holds the most probable option.
    """
    picked: bool = False
    """Whether it was uncertainty-sampled, which makes it a biased sample."""
    corrected: frozenset[str] = frozenset()
    """Ids of the labels that a human typed or confirmed in a correction column."""
    unconfirmed: frozenset[str] = frozenset()
    """Ids of the `soft` labels that are unconfirmed answers in an output of `compass run`."""
    logged_model: str = ""
    """The `model` of the logged response, if the case is a logged call."""


def hash_state(state: Content) -> str:
    """Return a key that is equal for equal states, in any order of their fields."""
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()


def compute_cases_digest(cases: Iterable[Case]) -> str:
    """Return a digest of the states, questions and labels, independent of the file format."""
    total = hashlib.sha256()
    for case in cases:
        questions = case.request.questions
        labelled = [(questions[name].fingerprint, label) for name, label in case.labels.items()]
        total.update(json.dumps([case.request.state, sorted(labelled)]).encode())
        if case.soft or case.picked:
            soft = [(questions[name].fingerprint, label) for name, label in case.soft.items()]
            total.update(json.dumps([sorted(soft), case.picked]).encode())
    return f"sha256:{total.hexdigest()}"
