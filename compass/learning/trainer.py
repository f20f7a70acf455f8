"""Fits one question's next head with `tune`'s code, and certifies it on the round's audit rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from compass.evaluation.budget import Certificate, certify_budget, find_rare_option_threshold
from compass.evaluation.metrics import Summary, compute_summary
from compass.learning.policy import Progress, Promotion
from compass.runtime.encoder_head import EncoderHead, Gate
from compass.tuning.encoder_head import (
    FOLD_COUNT,
    EmbeddedRows,
    Regularization,
    fit_calibrated_head,
)

NO_LABEL = -1
_GATE_COVERAGE = 0.99  # the certificate bounds the errors, so the gate only has to reject outliers
_ROUNDING_MARGIN = 1e-3  # a sureness differs slightly between a batch and a single row
_PRIOR_WEIGHTS = (10.0, 3.5)
_SHRINKAGE = 3.0
_MIN_COVERAGE = 0.01
_MIN_RELATIVE_COVERAGE = 0.95


class Examples(NamedTuple):
    """One question's labelled requests, in the order of their ids. Each array is [rows, ...]."""

    ids: np.ndarray
    embeddings: np.ndarray
    is_audit: np.ndarray
    is_escalated: np.ndarray
    """Whether the caller got the teacher's answer."""
    teacher_labels: np.ndarray
    human_labels: np.ndarray
    """Both are option indices, or `NO_LABEL`."""


class GatedHead(NamedTuple):
    head: EncoderHead
    gate: Gate

    def predict_probabilities(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return [rows, options], and whether each row is inside the gate."""
        distances = self.gate.compute_distances(embeddings)
        scores = self.head.compute_scores(embeddings, distances)
        return softmax(scores.astype(float), 1), distances <= 1

    def predict_verdicts(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's sureness, which is 0 outside the gate, and its verdict."""
        probabilities, is_inside = self.predict_probabilities(embeddings)
        return probabilities.max(1) * is_inside, probabilities.argmax(1)


class RoundHead(NamedTuple):
    head: EncoderHead
    last_example_id: int
    """It cannot have answered this example, or an earlier one."""


class TrainingJob(NamedTuple):
    progress: Progress
    examples: Examples
    round_heads: Sequence[RoundHead]
    """Every head of this round so far, promoted or not."""
    served_head: GatedHead | None


class TrainingResult(NamedTuple):
    candidate: GatedHead | None = None
    certificate: Certificate | None = None
    """Set only if the candidate is to be promoted."""
    withdraws_served_head: bool = False
    training_count: int = 0
    summary: Summary | None = None
    """The candidate's metrics, against the teacher, on the audit rows."""

    def advance_progress(self, progress: Progress, head_id: int, last_example_id: int) -> Progress:
        promotions = () if self.withdraws_served_head else progress.promotions
        if c := self.certificate:
            promotions += (Promotion(head_id, c.threshold, c.coverage, c.error_bound),)
        has_passed_all = c is not None and c.threshold == progress.training_sureness
        return progress.finish_stage(promotions, has_passed_all, last_example_id)


def select_training_rows(job: TrainingJob) -> np.ndarray:
    """Return a mask of the examples whose presence does not depend on the round's audit rows.

    The audit rows set the thresholds, and the thresholds decide what is escalated. A head fitted
    on every escalated row would therefore depend on the rows that are to certify it. But a row
    that each of the round's heads scores below `training_sureness` is escalated at any threshold.
    The other rows, and human labels for them, train from the next round on.
    """
    examples, progress = job.examples, job.progress
    is_selected = ~examples.is_audit & (examples.is_escalated | (examples.human_labels >= 0))
    for head, last_example_id in job.round_heads:
        scores = head.compute_scores(examples.embeddings, np.zeros(len(examples.ids)))
        is_unsure = softmax(scores, 1).max(1) < progress.training_sureness - _ROUNDING_MARGIN
        is_selected &= is_unsure | (examples.ids <= last_example_id)
    is_selected |= examples.ids <= progress.round_start_id
    return is_selected & (examples.ids > progress.training_start_id)


def run_training_job(
    job: TrainingJob, option_embeddings: np.ndarray, regularizations: Sequence[Regularization] = ()
) -> TrainingResult:
    progress, examples = job.progress, job.examples
    rows = _build_training_rows(examples, select_training_rows(job), option_embeddings)
    if len(rows.targets) < FOLD_COUNT:
        return TrainingResult()
    regularizations = regularizations or _list_regularizations(rows)
    candidate = GatedHead(*fit_calibrated_head(rows, regularizations, _GATE_COVERAGE))

    is_held_out = examples.is_audit & (examples.ids > progress.round_start_id)
    is_held_out &= examples.teacher_labels != NO_LABEL
    embeddings, labels = examples.embeddings[is_held_out], examples.teacher_labels[is_held_out]
    sureness, verdicts = candidate.predict_verdicts(embeddings)
    min_threshold = max(
        0.0 if progress.is_last_stage else progress.training_sureness,
        _protect_unaudited_options(rows, labels, regularizations),
    )
    certificate = certify_budget(
        sureness,
        verdicts,
        labels,
        progress.error_budget,
        progress.significance_level,
        min_threshold,
    )

    min_coverage, withdraws_served_head = _MIN_COVERAGE, False
    if job.served_head and (promotion := progress.promotion):
        served_sureness, served_verdicts = job.served_head.predict_verdicts(embeddings)
        rare_threshold = find_rare_option_threshold(served_sureness, served_verdicts, labels)
        if not (withdraws_served_head := promotion.threshold < rare_threshold):
            served_coverage = float((served_sureness >= promotion.threshold).mean())
            min_coverage = max(min_coverage, _MIN_RELATIVE_COVERAGE * served_coverage)
    return TrainingResult(
        candidate,
        certificate if certificate and certificate.coverage >= min_coverage else None,
        withdraws_served_head,
        len(rows.targets),
        compute_summary(candidate.predict_probabilities(embeddings)[0].tolist(), labels.tolist()),
    )


def _list_regularizations(rows: EmbeddedRows) -> list[Regularization]:
    """On BANKING77, whitening adds about 1.5 points of coverage to `tune`'s own grid.

    The weaker prior is for option texts that mislead, as they may after a drift.
    """
    grid = rows.list_regularizations()
    weights = {*_PRIOR_WEIGHTS, *(0.0 for entry in grid if entry.prior_weight == 0)}
    penalties = {1.5 * entry.penalty for entry in grid}
    return [Regularization(w, p, _SHRINKAGE) for w in sorted(weights) for p in sorted(penalties)]


def _build_training_rows(
    examples: Examples, is_selected: np.ndarray, option_embeddings: np.ndarray
) -> EmbeddedRows:
    """Keep one row of each state, since repeats would leak across the cross-validation folds.

    Its label is the latest from a human, or else the latest from the teacher.
    """
    index_by_state, labels = {}, np.full(len(examples.ids), NO_LABEL)
    states = np.round(examples.embeddings, 3) + 0.0  # which turns -0.0 into 0.0
    for source in (examples.teacher_labels, examples.human_labels):
        for index in np.flatnonzero(is_selected & (source != NO_LABEL)):
            index_by_state[states[index].tobytes()], labels[index] = index, source[index]
    indices = sorted(index_by_state.values())
    targets = np.eye(len(option_embeddings), dtype=np.float32)[labels[indices]]
    return EmbeddedRows(examples.embeddings[indices], targets, option_embeddings)


def _protect_unaudited_options(
    rows: EmbeddedRows, audit_labels: np.ndarray, regularizations: Sequence[Regularization]
) -> float:
    """Return the minimum threshold for the options that are too rare to be in the audit rows.

    If only one option has ever been seen, nothing shows that the head can recognize another.
    """
    labels = rows.targets.argmax(1)
    if len(np.union1d(labels, audit_labels)) < min(2, len(rows.option_embeddings)):
        return np.inf
    indices = np.flatnonzero(~np.isin(labels, audit_labels))
    if len(indices) == 0:
        return 0.0
    indices = indices[np.argsort(labels[indices], kind="stable")]
    sureness, verdicts = np.zeros(len(labels)), labels.copy()
    for held_out in filter(len, (indices[::2], indices[1::2])):
        is_fitted = ~np.isin(np.arange(len(labels)), held_out)
        if is_fitted.sum() < 2:
            return np.inf
        fitted = fit_calibrated_head(rows.select_rows(is_fitted), regularizations, _GATE_COVERAGE)
        predictions = GatedHead(*fitted).predict_verdicts(rows.embeddings[held_out])
        sureness[held_out], verdicts[held_out] = predictions
    return find_rare_option_threshold(sureness, verdicts, labels)
