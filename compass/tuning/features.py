"""The interface to a model's features, and a store of those of one rubric."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from compass.contract.request import Content, Question, Request
from compass.progress import ProgressCallback
from compass.tuning.dataset import QuestionDataset
from compass.versions.spec import Feature


class FeatureKey(NamedTuple):
    layer: int
    feature: Feature


class Features(NamedTuple):
    """The inputs of a head, for one row, or for several along a leading dimension."""

    base_scores: Tensor
    """[options]: the untuned scores that a head adds to. They are zero for a state head."""
    hidden_states: dict[FeatureKey, Tensor]
    """Each is [1 or options, hidden_size]."""


class QuestionSize(NamedTuple):
    """What one question adds for each state."""

    token_count: int
    byte_count: int


class FeatureExtractor(Protocol):
    """A frozen language model that heads are fitted on. It applies no head of its own."""

    layer_count: int
    bytes_per_state: int

    def count_tokens(self, request: Request) -> int:
        """Raise `TooManyTokens` if `request` exceeds a limit of the model."""

    def measure_question(self, question: Question) -> QuestionSize: ...

    def extract_state_features(
        self, states: Iterable[Content]
    ) -> Iterator[dict[FeatureKey, Tensor]]:
        """Yield the features of each state alone, in order."""

    def extract_question_features(
        self, requests: Iterable[Request]
    ) -> Iterator[dict[str, Features]]:
        """Yield each request's features by question id, in order. Scores alone are enough."""


class UntunedCost(NamedTuple):
    """What a question without a head costs."""

    token_count: int
    layer_count: int

    @classmethod
    def from_extractor(cls, extractor: FeatureExtractor, question: Question) -> UntunedCost:
        return cls(extractor.measure_question(question).token_count, extractor.layer_count)


class FeatureStore:
    """Extracts and holds the features of one rubric: each state once, and questions on demand."""

    def __init__(
        self,
        extractor: FeatureExtractor,
        datasets: Sequence[QuestionDataset],
        progress: ProgressCallback,
    ) -> None:
        self.extractor, self._datasets, self._progress = extractor, datasets, progress
        self._by_state: dict[str, dict[FeatureKey, Tensor]] = {}
        self._by_dataset: dict[str, list[Features]] = defaultdict(list)

    def load_states(self) -> None:
        states = {k: row.state for d in self._datasets for k, row in d.rows_by_state.items()}
        features = self.extractor.extract_state_features(states.values())
        tracked = self._track_progress("Reading the states", features, len(states))
        self._by_state = dict(zip(states, tracked, strict=True))

    def load_questions(self, row_counts: Mapping[str, int]) -> None:
        """Extend each dataset's question features to its first `row_counts[dataset.key]` rows."""
        row_slices = {key: slice(len(self._by_dataset[key]), n) for key, n in row_counts.items()}
        requests = build_requests(self._datasets, row_slices)
        features = self.extractor.extract_question_features(requests.values())
        for by_key in self._track_progress("Reading the questions", features, len(requests)):
            for key, row_features in by_key.items():
                self._by_dataset[key].append(row_features)

    def get_state_features(self, dataset: QuestionDataset) -> Features:
        scores = torch.zeros(len(dataset.rows_by_state), len(dataset.question.options))
        return Features(scores, _stack_rows([self._by_state[key] for key in dataset.rows_by_state]))

    def get_question_features(self, dataset: QuestionDataset) -> Features:
        scores, hidden_states = zip(*self._by_dataset[dataset.key], strict=True)
        return Features(torch.stack(scores), _stack_rows(hidden_states))

    def _track_progress[T](self, stage: str, items: Iterable[T], total: int) -> Iterator[T]:
        for done_count, item in enumerate(items, 1):
            self._progress(stage, done_count, total)
            yield item


def build_requests(
    datasets: Iterable[QuestionDataset], row_slices: Mapping[str, slice]
) -> dict[str, Request]:
    """Return one request per state in `row_slices`, in row order, with dataset keys as ids."""
    requests: dict[str, Request] = {}
    for dataset in datasets:
        for key, row in list(dataset.rows_by_state.items())[row_slices.get(dataset.key, slice(0))]:
            if key not in requests:
                requests[key] = Request.model_construct(state=row.state, questions={})
            requests[key].questions[dataset.key] = dataset.question
    return dict(sorted(requests.items()))


def _stack_rows(rows: Sequence[dict[FeatureKey, Tensor]]) -> dict[FeatureKey, Tensor]:
    return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
