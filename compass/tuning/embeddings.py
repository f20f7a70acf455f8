"""The embeddings of states and options for tuning, and each question's encoder candidates."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from scipy.special import softmax

from compass.contract.limits import Limits
from compass.contract.request import Content, Question, format_content
from compass.encoders.encoder import load_encoder
from compass.encoders.jobs import EncoderRunner
from compass.encoders.messages import EncoderRequest
from compass.encoders.texts import format_option
from compass.errors import CompassError, TooManyTokens
from compass.progress import ProgressCallback
from compass.runtime.encoder_head import EncoderHead, apply_decay
from compass.tuning.cache import FeatureCache, Tensors, compute_cache_key
from compass.tuning.dataset import QuestionDataset
from compass.tuning.encoder_head import (
    EmbeddedRows,
    Regularization,
    fit_encoder_head,
    fit_gate,
    predict_held_out,
)
from compass.tuning.selection import Candidate, Predictions, Targets
from compass.tuning.temperature import fit_temperature
from compass.versions.spec import Source

_CASCADE_GATE_COVERAGE = 0.97  # every state outside the gate costs a call to the fallback


class EmbeddingStore:
    """Embeds each text once. The encoder loads only if a text is not cached."""

    def __init__(self, source: Source, cache: FeatureCache) -> None:
        self.source, self._cache = source, cache
        self._entries: dict[str, Tensors] = {}

    def load_texts(self, texts: Sequence[str], progress: ProgressCallback | None = None) -> None:
        missing = [text for text in dict.fromkeys(texts) if text not in self._entries]
        pin = self.source.model_dump_json()
        keys = [compute_cache_key("embedding", pin, text) for text in missing]
        entries = self._cache.map_cached(self._embed_texts, missing, keys)
        for done_count, (text, entry) in enumerate(zip(missing, entries, strict=True), 1):
            self._entries[text] = entry
            if progress:
                progress("Embedding the states", done_count, len(missing))

    def is_too_long(self, state: Content) -> bool:
        return not self._entries[format_content(state)]

    def get_embeddings(self, texts: Sequence[str]) -> np.ndarray:
        """Return [texts, size]."""
        self.load_texts(texts)
        if any(map(self.is_too_long, texts)):
            raise TooManyTokens(f"A text has over {Limits().max_prompt_tokens} tokens.")
        return np.stack([self._entries[text]["embedding"] for text in texts])

    def get_option_embeddings(self, question: Question) -> np.ndarray:
        return self.get_embeddings(list(map(format_option, question.options)))

    @cached_property
    def _runner(self) -> EncoderRunner:
        return EncoderRunner(load_encoder(self.source))

    def _embed_texts(self, texts: list[str]) -> Iterator[Tensors]:
        max_tokens = Limits().max_prompt_tokens
        requests = (EncoderRequest(text, {}, max_tokens, max_tokens) for text in texts)
        for result in self._runner.run_requests(requests):
            yield {} if isinstance(result, CompassError) else {"embedding": result.embedding}


class EncoderSearch:
    """The gate and the cross-validated encoder heads of one question."""

    def __init__(
        self,
        store: EmbeddingStore,
        dataset: QuestionDataset,
        is_cascade: bool,
        progress: ProgressCallback,
    ) -> None:
        self.targets = Targets.from_dataset(dataset)
        self._rows = EmbeddedRows(
            store.get_embeddings([format_content(row.state) for row in dataset.rows]),
            self.targets.weighted.numpy(),
            store.get_option_embeddings(dataset.question),
        )
        folds = self.targets.split.fold_indices.numpy()
        regularizations, scores = self._rows.list_regularizations(), {}
        no_distances = np.zeros(len(folds), np.float32)
        for done_count, regularization in enumerate(regularizations):
            progress(f"Fitting {dataset.name}", done_count, len(regularizations))
            candidate = Candidate(
                "encoder head", None, regularization.penalty, regularization.prior_weight
            )
            scores[candidate] = predict_held_out(self._rows, folds, no_distances, regularization)
        coverage = (
            _CASCADE_GATE_COVERAGE
            if is_cascade
            else self._select_coverage(next(iter(scores.values())))
        )
        self.gate, self.distances = fit_gate(self._rows, folds, coverage)
        self.predictions: Predictions = {
            c: torch.from_numpy(apply_decay(s, self.distances)) for c, s in scores.items()
        }

    def _select_coverage(self, scores: np.ndarray) -> float:
        """A head that is nearly always right gets a low threshold, so its gate must be tighter."""
        temperature = fit_temperature(scores, self._rows.targets)
        mean_sureness = softmax(scores / temperature, axis=1).max(1).mean()
        return float(np.interp(mean_sureness, (0.93, 0.97), (0.94, 0.87)))

    def fit_head(self, candidate: Candidate) -> EncoderHead:
        return fit_encoder_head(
            self._rows, Regularization(candidate.prior_weight, candidate.penalty)
        )
