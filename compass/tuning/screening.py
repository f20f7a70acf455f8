"""Decides, from a small sample, whether the language model can still beat an encoder head."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compass.contract.request import Request
from compass.contract.tuned import compute_slot_key
from compass.errors import TooManyTokens
from compass.progress import ProgressCallback
from compass.tuning.cache import FeatureCache, compute_cache_key
from compass.tuning.dataset import MIN_LABELS_PER_OPTION, QuestionDataset
from compass.tuning.embeddings import EncoderSearch
from compass.tuning.features import FeatureExtractor, UntunedCost
from compass.tuning.selection import compute_losses, select_candidate

# The fraction of the label frequencies' log loss that an encoder head must remove. Below it, a head
# on the language model can win even where the untuned model is poor, given enough labels.
_MIN_EXPLAINED_LOSS, _MIN_EXPLAINED_LOSS_WITH_FEW_LABELS = 0.7, 0.5
_SAMPLE_TOKENS = 3000  # in the first round
_MIN_ROWS, _MAX_ROWS = 8, 24
_ROUND_FACTORS = (1, 3)


class Screening(NamedTuple):
    """The evidence on which an encoder head was selected."""

    base_scores: Tensor
    """[rows, options], for the dataset's first rows. It has none if the base was not read."""
    cost: UntunedCost


class Screener:
    def __init__(
        self,
        get_extractor: Callable[[], FeatureExtractor],
        cache: FeatureCache,
        base_digest: str,
        progress: ProgressCallback,
    ) -> None:
        self._get_extractor, self._cache = get_extractor, cache
        self._base_digest, self._progress = base_digest, progress

    def screen_question(self, dataset: QuestionDataset, search: EncoderSearch) -> Screening | None:
        """Return None if the language model can still win."""
        targets = search.targets.weighted
        scores = select_candidate(search.predictions, search.targets).held_out_scores
        losses = compute_losses(scores, targets)
        frequencies = (targets.sum(0) / targets.sum()).clamp_min(1e-9)
        baseline_losses = compute_losses(frequencies.log().expand_as(targets), targets)
        has_few_labels = len(targets) < MIN_LABELS_PER_OPTION * len(frequencies)
        required = _MIN_EXPLAINED_LOSS_WITH_FEW_LABELS if has_few_labels else _MIN_EXPLAINED_LOSS
        if losses.sum() > (1 - required) * baseline_losses.sum():
            return None
        # A changed option hardly changes how well the base does, so its losses are kept by the
        # question's id and type, for each state and label. Tuning again then loads no model.
        slot = self._base_digest, compute_slot_key(dataset.name, dataset.question)
        options, cost_key = dataset.question.options, compute_cache_key("cost", slot)
        loss_keys = [
            compute_cache_key("loss", slot, state_key, options[row.label].key)
            for state_key, row in dataset.rows_by_state.items()
        ]
        cached = self._cache.read_entries([cost_key, *loss_keys])
        indices = [index for index, key in enumerate(loss_keys) if key in cached]
        if cost_key in cached:
            cost = UntunedCost(*cached[cost_key]["cost"].tolist())
            base_loss = sum(cached[loss_keys[index]]["loss"].item() for index in indices)
            has_lost = len(indices) >= _MIN_ROWS and base_loss > losses[indices].sum()
            if has_lost or not _count_sample_rows(cost):
                return Screening(scores[:0], cost)

        extractor = self._get_extractor()
        cost = UntunedCost.from_extractor(extractor, dataset.question)
        self._cache.write_entries({cost_key: {"cost": np.array(cost)}})
        if not (row_count := _count_sample_rows(cost)):
            return Screening(scores[:0], cost)
        for factor in _ROUND_FACTORS:
            if (base_scores := self._read_sample(extractor, dataset, factor * row_count)) is None:
                break
            base_losses = compute_losses(base_scores, targets[: len(base_scores)])
            entries = ({"loss": loss} for loss in base_losses[:, None].numpy())
            self._cache.write_entries(dict(zip(loss_keys, entries, strict=False)))
            if base_losses.sum() > losses[: len(base_losses)].sum():
                return Screening(base_scores, cost)
        return None

    def _read_sample(
        self, extractor: FeatureExtractor, dataset: QuestionDataset, row_count: int
    ) -> Tensor | None:
        """Read the first rows, up to one that is over the token limit."""
        requests: list[Request] = []
        max_tokens = _SAMPLE_TOKENS * max(1, row_count / _MAX_ROWS)
        with suppress(TooManyTokens):
            for row in dataset.rows[:row_count]:
                request = Request.model_construct(state=row.state, questions={"": dataset.question})
                max_tokens -= extractor.count_tokens(request)
                if max_tokens < 0 and len(requests) >= _MIN_ROWS:
                    break
                requests.append(request)
        scores = []
        for features in extractor.extract_question_features(requests):
            scores.append(features[""].base_scores)
            self._progress("Reading a sample", len(scores), len(requests))
        return torch.stack(scores) if scores else None


def _count_sample_rows(cost: UntunedCost) -> int:
    """Return 0 for a question that is too long for a sample, and so too costly to be preferred."""
    row_count = min(_MAX_ROWS, _SAMPLE_TOKENS // max(1, cost.token_count))
    return row_count if row_count >= _MIN_ROWS else 0
