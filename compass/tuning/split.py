"""The split of a question's rows into fitting, calibration and evaluation rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compass.evaluation.metrics import get_verdict
from compass.evaluation.threshold import Threshold, find_threshold
from compass.tuning.dataset import LabelledRow, LabelSource
from compass.tuning.encoder_head import FOLD_COUNT, assign_folds

_MIN_CALIBRATION_ROWS = 2 * FOLD_COUNT
_NOT_EVALUATED = -1


class Fold(NamedTuple):
    """Boolean masks over the rows. `held_out` is disjoint from the other two."""

    fitting: Tensor
    calibration: Tensor
    held_out: Tensor


class EvaluationSample(NamedTuple):
    """The only input of every metric and threshold that `tune` reports."""

    probabilities: list[list[float]]
    labels: list[int]
    is_in_distribution: np.ndarray | bool = True

    @property
    def verdicts(self) -> list[int]:
        return list(map(get_verdict, self.probabilities))

    @property
    def gated_sureness(self) -> np.ndarray:
        """It is 0 outside the gate, where no threshold is cleared."""
        return np.array(list(map(max, self.probabilities))) * self.is_in_distribution

    def find_threshold(self, target_accuracy: float) -> Threshold | None:
        labels = np.array(self.labels)
        return find_threshold(self.gated_sureness, labels == self.verdicts, labels, target_accuracy)


@dataclass(frozen=True)
class RowSplit:
    """Cross-fitting: each fold is scored by a head fitted, selected and calibrated on the others.

    All rows are fitting rows. Calibration rows, which select a candidate and its temperature, are
    those that were sampled without bias. Evaluation rows also have a label from `label_source`.
    """

    fold_indices: Tensor
    is_unbiased: Tensor
    evaluation_labels: Tensor
    label_source: LabelSource

    @classmethod
    def from_rows(cls, rows: Sequence[LabelledRow], has_tuned_teacher: bool = False) -> RowSplit:
        fold_indices = torch.from_numpy(assign_folds([row.label for row in rows]))
        source = _select_label_source(rows, has_tuned_teacher)
        # A logged row that a human corrected is still evaluated against the log. Removing it would
        # remove the hardest rows from the sample.
        labels = [
            int(row.votes[source].argmax())
            if source in row.unbiased_sources - {LabelSource.SELF}
            else _NOT_EVALUATED
            for row in rows
        ]
        is_unbiased = [bool(row.unbiased_sources - {LabelSource.SELF}) for row in rows]
        if source is LabelSource.SELF:
            is_unbiased = [bool(row.unbiased_sources) for row in rows]
        return cls(fold_indices, torch.tensor(is_unbiased), torch.tensor(labels), source)

    def take_first(self, row_count: int) -> RowSplit:
        return replace(
            self,
            fold_indices=self.fold_indices[:row_count],
            is_unbiased=self.is_unbiased[:row_count],
            evaluation_labels=self.evaluation_labels[:row_count],
        )

    @property
    def calibration_mask(self) -> Tensor:
        """The unbiased rows, or all rows if those are too few to select a candidate."""
        has_enough = self.is_unbiased.sum() >= _MIN_CALIBRATION_ROWS
        return self.is_unbiased if has_enough else torch.ones_like(self.is_unbiased)

    def iterate_folds(self) -> Iterator[Fold]:
        for fold_index in range(FOLD_COUNT):
            held_out = self.fold_indices == fold_index
            yield Fold(~held_out, self.calibration_mask & ~held_out, held_out)

    def select_evaluation_sample(
        self, held_out_scores: Tensor, distances: np.ndarray | None = None
    ) -> EvaluationSample:
        """`held_out_scores` is [rows, options], for all rows or for the first of them.

        `distances` are those of all rows from the gate, if there is one.
        """
        labels = self.evaluation_labels[: len(held_out_scores)]
        mask = labels != _NOT_EVALUATED
        probabilities = held_out_scores[mask].double().softmax(1)
        is_inside = np.ones(len(mask), bool) if distances is None else distances[: len(mask)] <= 1
        return EvaluationSample(
            probabilities.tolist(), labels[mask].tolist(), is_inside[mask.numpy()]
        )


def _select_label_source(rows: Sequence[LabelledRow], has_tuned_teacher: bool) -> LabelSource:
    """Return the best source whose labels cannot have leaked, or `SELF` if there is none."""
    sources = {row.source for row in rows}
    if LabelSource.SELF in sources:
        return LabelSource.SELF
    if has_tuned_teacher and LabelSource.MODEL in sources:
        return LabelSource.MODEL
    unbiased_sources = {source for row in rows for source in row.unbiased_sources}
    return max(unbiased_sources - {LabelSource.SELF}, default=max(sources))
