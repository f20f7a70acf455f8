"""Finds a head for each question of a rubric, extracting as few question features as possible."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from compass.progress import ProgressCallback
from compass.runtime.encoder_head import EncoderHead, Gate
from compass.runtime.linear_head import LinearHead
from compass.tuning.dataset import MIN_LABELS_PER_OPTION, QuestionDataset
from compass.tuning.embeddings import EncoderSearch
from compass.tuning.features import FeatureExtractor, FeatureStore, UntunedCost
from compass.tuning.screening import Screening
from compass.tuning.selection import (
    Candidate,
    Method,
    Predictions,
    Targets,
    cross_validate,
    get_best_by_method,
    is_token_free_head_clearly_best,
    select_candidate,
)
from compass.tuning.split import EvaluationSample, RowSplit

_SAMPLE_TOKENS = 50_000  # of one question, in the first round
_MIN_SAMPLE_ROWS = 50
_MAX_QUESTION_BYTES = 4e9  # of features, for one rubric


class SearchResult(NamedTuple):
    dataset: QuestionDataset
    split: RowSplit
    candidate: Candidate
    head: LinearHead | EncoderHead | None
    """Fitted on all rows. None if the untuned answers are best."""
    gate: Gate | None
    compared: dict[Method, EvaluationSample]
    """Each method's best candidate. `none` is the untuned base, on the rows that it read."""
    after: EvaluationSample
    untuned_cost: UntunedCost

    @classmethod
    def from_screening(
        cls, dataset: QuestionDataset, search: EncoderSearch, screening: Screening
    ) -> SearchResult:
        split, predictions = search.targets.split, search.predictions
        candidate, temperature, scores = select_candidate(predictions, search.targets)
        head = search.fit_head(candidate).apply_temperature(temperature)
        after = split.select_evaluation_sample(scores, search.distances)
        before = split.select_evaluation_sample(screening.base_scores)
        compared: dict[Method, EvaluationSample] = {"encoder head": after, "none": before}
        return cls(dataset, split, candidate, head, search.gate, compared, after, screening.cost)


def compute_row_limits(
    extractor: FeatureExtractor, datasets: Sequence[QuestionDataset]
) -> dict[str, int]:
    """Return, by dataset key, how many rows' question features fit in the memory budget."""
    byte_count = sum(extractor.measure_question(d.question).byte_count for d in datasets)
    max_rows = max(_MIN_SAMPLE_ROWS, int(_MAX_QUESTION_BYTES // max(1, byte_count)))
    return {dataset.key: min(len(dataset.rows_by_state), max_rows) for dataset in datasets}


def search_heads(
    extractor: FeatureExtractor,
    datasets: Sequence[QuestionDataset],
    encoder_searches: Mapping[str, EncoderSearch],
    progress: ProgressCallback,
    is_token_free: bool = False,
) -> Iterator[SearchResult]:
    """State features are cheap, so state heads are tried on all rows first.

    A question can have hundreds of times as many tokens. Its features are extracted for a random
    sample, and then for all rows unless a head that needs no tokens is already clearly best. With
    `is_token_free`, only such a head is selected, if there is one.
    """
    store = FeatureStore(extractor, datasets, progress)
    store.load_states()
    row_limits = compute_row_limits(extractor, datasets)
    searches = []
    for dataset in datasets:
        encoder_search, max_rows = encoder_searches.get(dataset.key), row_limits[dataset.key]
        search = _HeadSearch(store, dataset, encoder_search, max_rows, progress)
        if is_token_free and search.token_free_predictions:
            yield search.build_result(search.token_free_predictions, search.targets)
        else:
            searches.append(search)
    while searches:
        store.load_questions({search.dataset.key: search.row_count for search in searches})
        pending_searches = []
        for search in searches:
            if result := search.select_head():
                yield result
            else:
                pending_searches.append(search)
        searches = pending_searches


class _HeadSearch:
    """Compares one question's token-free heads with the candidates that read the question."""

    def __init__(
        self,
        store: FeatureStore,
        dataset: QuestionDataset,
        encoder_search: EncoderSearch | None,
        max_rows: int,
        progress: ProgressCallback,
    ) -> None:
        self.dataset, self._store, self._max_rows = dataset, store, max_rows
        self._encoder_search = encoder_search
        self._progress = partial(progress, f"Fitting {dataset.name}")
        self.targets = Targets.from_dataset(dataset)
        self.token_free_predictions = dict(encoder_search.predictions if encoder_search else {})
        features = store.get_state_features(dataset)
        if features.hidden_states and not dataset.find_rare_options(MIN_LABELS_PER_OPTION):
            self.token_free_predictions |= cross_validate(features, self.targets, self._progress)
        self._compared: dict[Method, Tensor] = {}
        self._cost = UntunedCost.from_extractor(store.extractor, dataset.question)
        self.row_count = max_rows
        """The number of rows whose question features `select_head` needs."""
        sample_size = max(_MIN_SAMPLE_ROWS, _SAMPLE_TOKENS // max(1, self._cost.token_count))
        if self.token_free_predictions and sample_size < max_rows / 2:  # else it saves too little
            self.row_count = sample_size

    def select_head(self) -> SearchResult | None:
        """Return None after raising `row_count`, if the sample was inconclusive."""
        row_count, features = self.row_count, self._store.get_question_features(self.dataset)
        targets = self.targets.take_first(row_count)
        predictions = {Candidate("none"): features.base_scores}
        predictions |= cross_validate(features, targets, self._progress)
        self._compared = get_best_by_method(predictions, targets)
        predictions |= {c: scores[:row_count] for c, scores in self.token_free_predictions.items()}
        if row_count == self._max_rows:
            return self.build_result(predictions, targets)
        if is_token_free_head_clearly_best(predictions, targets):
            return self.build_result(self.token_free_predictions, self.targets)
        self.row_count = self._max_rows
        return None

    def build_result(self, predictions: Predictions, targets: Targets) -> SearchResult:
        dataset, split, encoder_search = self.dataset, self.targets.split, self._encoder_search
        candidate, temperature, scores = select_candidate(predictions, targets)
        head: LinearHead | EncoderHead | None = None
        if candidate.method == "encoder head" and encoder_search:
            head = encoder_search.fit_head(candidate).apply_temperature(temperature)
        elif candidate.method != "none":
            if candidate.method == "state head":
                features, targets = self._store.get_state_features(dataset), self.targets
            else:
                features = self._store.get_question_features(dataset)
            all_rows = torch.ones(len(targets.weighted), dtype=torch.bool)
            head = candidate.fit(features, targets, all_rows).apply_temperature(temperature)
        gate, distances = (
            (encoder_search.gate, encoder_search.distances) if encoder_search else (None, None)
        )
        by_method = get_best_by_method(self.token_free_predictions, self.targets) | self._compared
        compared = {method: split.select_evaluation_sample(s) for method, s in by_method.items()}
        after = split.select_evaluation_sample(scores, distances)
        return SearchResult(dataset, split, candidate, head, gate, compared, after, self._cost)
