"""Fits an encoder head and its gate on embeddings. It needs no torch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from compass.runtime.encoder_head import EncoderHead, Gate
from compass.tuning.logistic import BIAS_PENALTY, compute_cross_entropy, minimize_loss
from compass.tuning.temperature import fit_temperature

FOLD_COUNT = 5
GATE_COVERAGE = 0.93
"""The fraction of held-out rows that are inside the gate."""
_MIN_LABELS_WITHOUT_PRIOR = 10
_COVARIANCE_SHRINKAGE = 0.5  # added to each variance, in units of their mean
_TYPICAL_CURVATURE = 0.1  # of one row's loss, summed over the options


class Regularization(NamedTuple):
    """Each is relative to the embeddings' total variance, which differs among encoders."""

    prior_weight: float
    """The weights shrink toward this multiple of the option texts' embeddings."""
    penalty: float
    shrinkage: float | None = None
    """If set, the head is fitted after whitening, with this much added to each variance."""


class EmbeddedRows(NamedTuple):
    """The labelled rows of one question, in float32."""

    embeddings: np.ndarray
    """[rows, size]"""
    targets: np.ndarray
    """[rows, options]: each label as a distribution, times its sample weight."""
    option_embeddings: np.ndarray
    """[options, size]"""

    def select_rows(self, mask: np.ndarray) -> EmbeddedRows:
        return EmbeddedRows(self.embeddings[mask], self.targets[mask], self.option_embeddings)

    def count_labels(self) -> np.ndarray:
        return np.bincount(self.targets.argmax(1), minlength=len(self.option_embeddings))

    def list_regularizations(self) -> list[Regularization]:
        """With few labels of an option, cross-validation cannot show that its text is useless."""
        weights = (7.0, 0.0) if self.count_labels().min() >= _MIN_LABELS_WITHOUT_PRIOR else (7.0,)
        return [Regularization(weight, penalty) for weight in weights for penalty in (0.03, 0.3)]

    def add_unlabelled_options(self) -> EmbeddedRows:
        """Add a row with the text of each option that has no label, so that it can be chosen."""
        option_count, is_unlabelled = len(self.option_embeddings), self.count_labels() == 0
        weight = self.targets.sum() / (~is_unlabelled).sum()
        targets = weight * np.eye(option_count, dtype=np.float32)[is_unlabelled]
        return EmbeddedRows(
            np.vstack([self.embeddings, self.option_embeddings[is_unlabelled]]),
            np.vstack([self.targets, targets], dtype=np.float32),
            self.option_embeddings,
        )


def assign_folds(labels: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return each row's fold index. Assigning them in label order stratifies the folds."""
    return np.argsort(np.argsort(labels, kind="stable")) % FOLD_COUNT


def fit_calibrated_head(
    rows: EmbeddedRows,
    regularizations: Sequence[Regularization] = (),
    gate_coverage: float = GATE_COVERAGE,
) -> tuple[EncoderHead, Gate]:
    """Select the regularization and the temperature by cross-validation, and fit on all rows."""
    folds = assign_folds(rows.targets.argmax(1))
    gate, distances = fit_gate(rows, folds, gate_coverage)
    results = []
    for regularization in regularizations or rows.list_regularizations():
        scores = predict_held_out(rows, folds, distances, regularization)
        temperature = fit_temperature(scores, rows.targets)
        loss, _ = compute_cross_entropy(scores / temperature, rows.targets)
        results.append((loss, regularization, temperature))
    _, regularization, temperature = min(results)
    return fit_encoder_head(rows, regularization).apply_temperature(temperature), gate


def predict_held_out(
    rows: EmbeddedRows, folds: np.ndarray, distances: np.ndarray, regularization: Regularization
) -> np.ndarray:
    """Return [rows, options]: each row's scores from a head that was fitted on the other folds."""
    scores = np.empty_like(rows.targets)
    for held_out in _iterate_folds(folds):
        head = fit_encoder_head(rows.select_rows(~held_out), regularization)
        scores[held_out] = head.compute_scores(rows.embeddings[held_out], distances[held_out])
    return scores


def fit_encoder_head(rows: EmbeddedRows, regularization: Regularization) -> EncoderHead:
    if regularization.shrinkage:
        whitening = _fit_whitening(rows, regularization.shrinkage)[0].astype(np.float32)
        rows = EmbeddedRows(
            rows.embeddings @ whitening, rows.targets, rows.option_embeddings @ whitening
        )
        weight, bias = fit_encoder_head(rows, regularization._replace(shrinkage=None))
        return EncoderHead(weight @ whitening.T, bias)
    embeddings, targets, option_embeddings = rows.add_unlabelled_options()
    row_count, option_count = targets.shape
    mean = embeddings.mean(0)
    centred = embeddings - mean
    variance = max(float(np.vdot(centred, centred)) / row_count, 1e-6)
    prior = regularization.prior_weight / variance * option_embeddings
    prior_scores = centred @ prior.T + (prior - prior.mean(0)) @ mean
    # Along the principal axes, each scaled by its curvature, L-BFGS converges in about 20 steps.
    eigenvalues, axes = np.linalg.eigh(centred.T @ centred)
    is_spanned = eigenvalues > 1e-5 * variance
    penalties = np.array([regularization.penalty * variance] * is_spanned.sum() + [BIAS_PENALTY])
    curvatures = _TYPICAL_CURVATURE / option_count * np.array([*eigenvalues[is_spanned], row_count])
    scales = ((curvatures + penalties) ** -0.5).astype(np.float32)
    penalties, axes = (penalties * scales**2).astype(np.float32), axes[:, is_spanned]
    features = np.hstack([centred @ axes, np.ones((row_count, 1), np.float32)]) * scales

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weight = parameters.astype(np.float32).reshape(option_count, -1)
        loss, errors = compute_cross_entropy(prior_scores + features @ weight.T, targets)
        gradient = errors.T @ features + penalties * weight
        return loss + float(np.vdot(penalties * weight, weight)) / 2, gradient.ravel().astype(float)

    solution = minimize_loss(compute_loss_and_gradient, np.zeros(option_count * len(scales)), 1e-3)
    fitted = solution.astype(np.float32).reshape(option_count, -1) * scales
    offsets = fitted[:, :-1] @ axes.T
    return EncoderHead(prior + offsets, fitted[:, -1] - (offsets + prior.mean(0)) @ mean)


def fit_gate(
    rows: EmbeddedRows, folds: np.ndarray, coverage: float = GATE_COVERAGE
) -> tuple[Gate, np.ndarray]:
    """Return the gate, and each row's distance from a gate that was fitted on the other folds."""
    distances = np.empty(len(folds), np.float32)
    for held_out in _iterate_folds(folds):
        gate = _fit_unit_gate(rows.select_rows(~held_out))
        distances[held_out] = gate.compute_distances(rows.embeddings[held_out])
    radius = np.quantile(distances, [coverage], method="higher").astype(np.float32).clip(min=1e-3)
    return _fit_unit_gate(rows)._replace(radius=radius), distances / radius


def _fit_unit_gate(rows: EmbeddedRows) -> Gate:
    whitening, means = _fit_whitening(rows, _COVARIANCE_SHRINKAGE)
    centroids = means @ whitening
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True).clip(min=1e-12)
    return Gate(whitening.astype(np.float32), centroids.astype(np.float32), np.ones(1, np.float32))


def _fit_whitening(rows: EmbeddedRows, shrinkage: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the transform that whitens the within-option covariance, and each option's mean.

    Each option's text counts as one more row, so that no mean is one state's embedding.
    """
    option_count, size = rows.option_embeddings.shape
    embeddings = np.vstack([rows.embeddings, rows.option_embeddings], dtype=np.float64)
    labels = np.append(rows.targets.argmax(1), np.arange(option_count))
    membership = labels == np.arange(option_count)[:, None]
    means = membership @ embeddings / membership.sum(1, keepdims=True)
    residuals = embeddings - means[labels]
    covariance = residuals.T @ residuals / len(labels)
    covariance += max(shrinkage * covariance.trace() / size, 1e-9) * np.eye(size)
    return solve_triangular(np.linalg.cholesky(covariance), np.eye(size), lower=True).T, means


def _iterate_folds(folds: np.ndarray) -> Iterator[np.ndarray]:
    return (folds == index for index in np.unique(folds))
