"""The loss and the optimizer of multinomial logistic regression."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

BIAS_PENALTY = 0.5
_MAX_ITERATIONS = 60


def compute_cross_entropy(scores: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the total loss and its gradient. Autograd would dominate hundreds of small fits.

    Both arrays are [rows, options]. A row of `targets` is a distribution times its sample weight.
    """
    scores = scores - scores.max(1, keepdims=True)
    exponentials, weights = np.exp(scores), targets.sum(1, keepdims=True)
    totals = exponentials.sum(1, keepdims=True)
    loss = (weights * np.log(totals)).sum(dtype=np.float64) - float(np.vdot(targets, scores))
    return loss, exponentials * (weights / totals) - targets


def minimize_loss(
    compute_loss_and_gradient: Callable[[np.ndarray], tuple[float, np.ndarray]],
    initial_parameters: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    options = {"maxiter": _MAX_ITERATIONS, "maxcor": 6, "ftol": tolerance}
    return minimize(
        compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", options=options
    ).x
