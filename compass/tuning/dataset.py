"""Groups labelled cases by question, with one row for each distinct state."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache

import numpy as np

from compass.contract.request import Content, Question
from compass.contract.tuned import compute_wording_key
from compass.data.labels.case import Case, hash_state
from compass.errors import UsageError
from compass.versions.spec import NAME_PATTERN
from compass.versions.version import Version, list_catalogue, load_catalogue_version

MIN_STATES = 20
MIN_LABELS_PER_OPTION = 5
"""For a state head, which learns an option from its labels alone."""
MAX_STATES = 10_000
"""Per question. A linear head gains little from more, and their features fill memory."""


class LabelSource(IntEnum):
    """In rising order of precedence."""

    SELF = 0
    """An unconfirmed answer that may come from the base or from a version tuned on these rows."""
    MODEL = 1
    HUMAN = 2


@dataclass
class LabelledRow:
    """The labels of one state for one question, from all the cases that have this state."""

    case_id: str
    state: Content
    votes: dict[LabelSource, np.ndarray] = field(default_factory=dict)
    """By source, [options]: the sum of its labels, each a distribution."""
    unbiased_sources: set[LabelSource] = field(default_factory=set)
    """The sources that labelled this state in a case that was not uncertainty-sampled."""

    def add_label(self, source: LabelSource, label: np.ndarray, is_unbiased: bool) -> None:
        self.votes[source] = self.votes.get(source, 0) + label
        if is_unbiased:
            self.unbiased_sources.add(source)

    @property
    def source(self) -> LabelSource:
        return max(self.votes)

    @property
    def target(self) -> np.ndarray:
        return self.votes[self.source] / self.votes[self.source].sum()

    @property
    def label(self) -> int:
        return int(self.votes[self.source].argmax())


@dataclass
class QuestionDataset:
    """The rows of one question, under any id and with any white space."""

    key: str
    task: str
    name: str
    question: Question
    """In the first case's wording, which is used for every row and every later request."""
    rows_by_state: dict[str, LabelledRow] = field(default_factory=dict)
    """By `hash_state`, in the order of those keys, which shuffles the rows reproducibly."""
    ignored_label_count: int = 0
    """The number of self-labelled rows that were removed."""
    has_tuned_teacher: bool = False
    """Whether the model labels come from a head that may have been fitted on the human labels."""

    @property
    def rows(self) -> list[LabelledRow]:
        return list(self.rows_by_state.values())

    @property
    def is_tunable(self) -> bool:
        return _are_tunable(self.rows)

    def find_rare_options(self, min_labels: int) -> list[str]:
        counts = Counter(row.label for row in self.rows)
        options = enumerate(self.question.options)
        return [option.key for index, option in options if counts[index] < min_labels]


def build_datasets(cases: Iterable[Case], base: Version) -> list[QuestionDataset]:
    """Return a dataset for each wording, whether or not it has enough labels to be tuned."""
    datasets: dict[str, QuestionDataset] = {}
    for case in cases:
        state_key = hash_state(case.request.state)
        for name, label in case.labels.items():
            question = case.request.questions[name]
            key = compute_wording_key(question)
            dataset = datasets.setdefault(key, QuestionDataset(key, case.task, name, question))
            row = dataset.rows_by_state.setdefault(
                state_key, LabelledRow(case.id, case.request.state)
            )
            if name in case.soft:
                distribution = np.array(case.soft[name])
            else:
                distribution = (np.arange(len(question.options)) == label).astype(float)
            row.add_label(
                classify_label(case, name, base), distribution, is_unbiased=not case.picked
            )
    for dataset in datasets.values():
        _select_rows(dataset, has_head=bool(find_head_keys(base, dataset.question)))
    return list(datasets.values())


def classify_label(case: Case, question_id: str, base: Version) -> LabelSource:
    if question_id not in case.soft:
        return LabelSource.HUMAN
    is_base_model = _may_share_weights(case.logged_model, base.spec.name, base.weights_key)
    is_self_label = question_id in case.unconfirmed or is_base_model
    return LabelSource.SELF if is_self_label else LabelSource.MODEL


def find_head_keys(version: Version, question: Question) -> list[str]:
    """Return the keys under which `version` stores a head for `question`, in either format."""
    keys = compute_wording_key(question), question.fingerprint
    return [key for key in keys if key in version.spec.heads]


def select_tunable(datasets: Sequence[QuestionDataset]) -> list[QuestionDataset]:
    if tunable := [dataset for dataset in datasets if dataset.is_tunable]:
        return tunable
    max_count = max((len(dataset.rows_by_state) for dataset in datasets), default=0)
    message = (
        f"Too few labels, so nothing was changed. A question needs {MIN_STATES} distinct states "
        f"and two different labels, and the largest question has {max_count} states."
    )
    if any(dataset.ignored_label_count for dataset in datasets):
        message += " Unconfirmed answers cannot refit a tuned question: pass its earlier files too."
    raise UsageError(message)


def group_by_rubric(datasets: Sequence[QuestionDataset]) -> list[list[QuestionDataset]]:
    """Group questions that mostly share their states, so that each state is encoded once."""
    rubrics: list[list[QuestionDataset]] = []
    for dataset in datasets:
        for rubric in rubrics:
            shared_count = len(rubric[0].rows_by_state.keys() & dataset.rows_by_state.keys())
            if 2 * shared_count >= len(dataset.rows_by_state):
                rubric.append(dataset)
                break
        else:
            rubrics.append([dataset])
    return rubrics


@lru_cache
def _may_share_weights(model_name: str, base_name: str, weights_key: str) -> bool:
    """A log holds only a name, so any version outside the catalogue may derive from the base."""
    if model_name in list_catalogue():
        return (
            model_name == base_name or load_catalogue_version(model_name).weights_key == weights_key
        )
    return bool(re.fullmatch(NAME_PATTERN, model_name))


def _select_rows(dataset: QuestionDataset, has_head: bool) -> None:
    """Remove self-labelled rows if there is an alternative, then cap and shuffle the rest.

    A tuned version's answers encode its training labels, so fitting on them would leak those
    labels into the folds that hold them out.
    """
    rows = dataset.rows_by_state
    independent_rows = {key: row for key, row in rows.items() if row.source > LabelSource.SELF}
    if has_head or _are_tunable(list(independent_rows.values())):
        dataset.ignored_label_count = len(rows) - len(independent_rows)
        rows = independent_rows
    keys = sorted(rows, key=lambda key: (-rows[key].source, key))[:MAX_STATES]
    dataset.rows_by_state = {key: rows[key] for key in sorted(keys)}


def _are_tunable(rows: Sequence[LabelledRow]) -> bool:
    return len(rows) >= MIN_STATES and len({row.label for row in rows}) > 1
