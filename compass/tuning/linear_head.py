"""Regularised logistic regression on features, added to the base's scores."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compass.runtime.linear_head import LinearHead
from compass.tuning.logistic import BIAS_PENALTY, compute_cross_entropy, minimize_loss

_SHARED_PRIOR = 3.0  # a direction that all options use learns from all labels, so it may be larger


def fit_linear_head(
    base_scores: Tensor, features: Tensor | None, targets: Tensor, penalty: float, is_ordinal: bool
) -> LinearHead:
    """`base_scores` is [rows, options] and `features` is [rows, 1 or options, hidden_size].

    Each row of `targets` is a distribution over the options, times its sample weight.
    """
    row_count, option_count = base_scores.shape
    inputs = base_scores.new_zeros((row_count, 1, 0)) if features is None else features
    # Channel magnitudes differ by factors of 1,000. This scaling gives each row a norm near 1.
    mean = inputs.mean(0)
    deviation = (inputs - mean).square().mean((0, 1)).sqrt().clamp_min(1e-6)
    deviation *= max(1, inputs.shape[2]) ** 0.5
    is_shared = inputs.shape[1] > 1
    mixing = _build_mixing_matrix(option_count, is_shared, is_ordinal)
    centred = base_scores - base_scores.mean(1, keepdim=True)
    objective = _Objective(
        centred.numpy(), ((inputs - mean) / deviation).numpy(), targets.numpy(), mixing, penalty
    )
    initial_parameters = np.zeros(1 + option_count + mixing.shape[1] * inputs.shape[2])
    initial_parameters[0] = 1.0
    solution = minimize_loss(objective.compute_loss_and_gradient, initial_parameters, 1e-5)
    scale, bias, components = objective.unpack_parameters(solution)
    weight = torch.from_numpy(mixing @ components) / deviation
    offset = torch.from_numpy(bias) - (weight * mean).sum(-1)
    return LinearHead(float(scale), offset, None if features is None else weight)


def _build_mixing_matrix(option_count: int, is_shared: bool, is_ordinal: bool) -> np.ndarray:
    """Return [options, components]: one component per option, one shared by all branches, and
    one that is linear in the level of an ordinal question."""
    columns = [np.eye(option_count)]
    if is_shared:
        columns.append(np.full((option_count, 1), _SHARED_PRIOR))
    if is_ordinal:
        columns.append(_SHARED_PRIOR * np.linspace(-1, 1, option_count)[:, None])
    return np.hstack(columns).astype(np.float32)


class _Objective(NamedTuple):
    base_scores: np.ndarray
    features: np.ndarray
    targets: np.ndarray
    mixing: np.ndarray
    penalty: float

    def unpack_parameters(
        self, parameters: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the scale of the base's scores, the biases and the weight components."""
        option_count, component_count = self.mixing.shape
        parameters = parameters.astype(np.float32)
        components = parameters[1 + option_count :].reshape(component_count, self.features.shape[2])
        return parameters[0], parameters[1 : 1 + option_count], components

    def compute_loss_and_gradient(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale, bias, components = self.unpack_parameters(parameters)
        projected = _project_features(self.features, self.mixing @ components)
        scores = scale * self.base_scores + bias + projected
        loss, errors = compute_cross_entropy(scores, self.targets)
        weight_prior = self.penalty * np.vdot(components, components)
        loss += (weight_prior + BIAS_PENALTY * bias @ bias + (scale - 1) ** 2) / 2
        if self.features.shape[1] == 1:
            weight_gradient = errors.T @ self.features[:, 0]
        else:
            weight_gradient = np.einsum("co,cow->ow", errors, self.features)
        gradient = [
            [np.vdot(errors, self.base_scores) + scale - 1],
            errors.sum(0) + BIAS_PENALTY * bias,
            (self.mixing.T @ weight_gradient + self.penalty * components).ravel(),
        ]
        return loss / len(scores), np.concatenate(gradient, dtype=np.float64) / len(scores)


def _project_features(features: np.ndarray, weight: np.ndarray) -> np.ndarray:
    if features.shape[1] == 1:
        return features[:, 0] @ weight.T
    return np.einsum("cow,ow->co", features, weight)
