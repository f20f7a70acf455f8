"""Tries the candidates for all questions, cheapest first, and loads only the models it needs."""

import logging
from collections.abc import Sequence

from compass.contract.request import format_content
from compass.data.formats.text import format_count
from compass.errors import TooManyTokens
from compass.progress import ProgressCallback
from compass.tuning.cache import FeatureCache
from compass.tuning.cascade import FallbackModel
from compass.tuning.dataset import QuestionDataset, group_by_rubric, select_tunable
from compass.tuning.embeddings import EmbeddingStore, EncoderSearch
from compass.tuning.features import FeatureExtractor, build_requests
from compass.tuning.screening import Screener
from compass.tuning.search import SearchResult, compute_row_limits, search_heads
from compass.versions.version import Version

logger = logging.getLogger(__name__)


class Tuner:
    def __init__(
        self,
        base: Version,
        cache: FeatureCache,
        progress: ProgressCallback,
        extractor: FeatureExtractor | None = None,
    ) -> None:
        self._base, self._cache, self._progress, self._extractor = base, cache, progress, extractor
        self._embeddings = EmbeddingStore(base.spec.encoder, cache) if base.spec.encoder else None
        self._skipped: dict[str, str] = {}
        """By state key, why each state was skipped."""

    def search_heads(
        self, datasets: Sequence[QuestionDataset], use_encoder: bool, fallback: FallbackModel | None
    ) -> dict[str, SearchResult]:
        """Return a result for each tunable dataset, by key and in order."""
        results: dict[str, SearchResult] = {}
        encoder_searches: dict[str, EncoderSearch] = {}
        store = self._embeddings
        # Reading a question costs as much as asking a fallback that has the same weights.
        is_token_free = fallback is not None and fallback.weights_key == self._base.weights_key

        def search_encoder(dataset: QuestionDataset) -> EncoderSearch:
            assert store is not None
            return EncoderSearch(store, dataset, fallback is not None, self._progress)

        if store:
            self._embed_states(store, select_tunable(datasets))
        if store and use_encoder:
            base_id = self._base.weights_key + str(self._base.spec.similarity)
            screener = Screener(self._get_extractor, self._cache, base_id, self._progress)
            for dataset in select_tunable(datasets):
                search = encoder_searches[dataset.key] = search_encoder(dataset)
                if screening := screener.screen_question(dataset, search):
                    results[dataset.key] = SearchResult.from_screening(dataset, search, screening)
        if remaining := [d for d in select_tunable(datasets) if d.key not in results]:
            extractor = self._get_extractor()
            self._remove_long_states(extractor, remaining)
            remaining = [d for d in select_tunable(datasets) if d.key not in results]
            for dataset in remaining:
                previous = encoder_searches.get(dataset.key)
                if previous and len(previous.distances) != len(dataset.rows_by_state):
                    encoder_searches[dataset.key] = search_encoder(dataset)
            _log_memory_estimate(extractor, rubrics := group_by_rubric(remaining))
            for rubric in rubrics:
                for result in search_heads(
                    extractor, rubric, encoder_searches, self._progress, is_token_free
                ):
                    results[result.dataset.key] = result
        if self._skipped:
            count, example = (
                format_count(len(self._skipped), "state"),
                next(iter(self._skipped.values())),
            )
            logger.warning("Skipped %s over the token limit, such as %s", count, example)
        return {dataset.key: results[dataset.key] for dataset in datasets if dataset.key in results}

    def _get_extractor(self) -> FeatureExtractor:
        if self._extractor is None:
            from compass.runtime.model import Model
            from compass.tuning.causal_features import CausalFeatureExtractor

            self._progress("Loading the base", 0, 1)
            model = Model(self._base, cache_checks=True)
            self._extractor = CausalFeatureExtractor(model, self._cache, self._embeddings)
        return self._extractor

    def _embed_states(self, store: EmbeddingStore, datasets: Sequence[QuestionDataset]) -> None:
        rows = {key: row for dataset in datasets for key, row in dataset.rows_by_state.items()}
        states = [row.state for dataset in datasets for row in dataset.rows]
        store.load_texts(list(map(format_content, states)), self._progress)
        for state_key, row in rows.items():
            if store.is_too_long(row.state):
                self._skipped[state_key] = row.case_id
                for dataset in datasets:
                    dataset.rows_by_state.pop(state_key, None)

    def _remove_long_states(
        self, extractor: FeatureExtractor, datasets: Sequence[QuestionDataset]
    ) -> None:
        requests = build_requests(datasets, {dataset.key: slice(None) for dataset in datasets})
        for state_key, request in requests.items():
            try:
                extractor.count_tokens(request)
            except TooManyTokens as error:
                message = str(error)
                for dataset in datasets:
                    if dataset.key in request.questions:
                        case_id = dataset.rows_by_state.pop(state_key).case_id
                        message = message.replace(dataset.key, dataset.name)
                self._skipped[state_key] = f"{case_id}: {message}"


def _log_memory_estimate(
    extractor: FeatureExtractor, rubrics: Sequence[Sequence[QuestionDataset]]
) -> None:
    """Rubrics are tuned one at a time, so the largest determines peak memory."""
    max_bytes, total_state_count = 0, 0
    for rubric in rubrics:
        row_limits = compute_row_limits(extractor, rubric)
        state_count = len({key for dataset in rubric for key in dataset.rows_by_state})
        byte_count = state_count * extractor.bytes_per_state + sum(
            row_limits[dataset.key] * extractor.measure_question(dataset.question).byte_count
            for dataset in rubric
        )
        max_bytes, total_state_count = max(max_bytes, byte_count), total_state_count + state_count
    logger.warning(
        "Tuning %s on %d states. It will hold up to %d MB of hidden states at a time.",
        format_count(sum(map(len, rubrics)), "question"),
        total_state_count,
        max(1, 2 * max_bytes // 10**6),  # a fit works on its own copy
    )
