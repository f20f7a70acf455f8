"""Selects, by cross-validation, the cheapest head that is as good as any for one question."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compass.runtime.linear_head import LinearHead, fit_region
from compass.tuning.dataset import LabelledRow, LabelSource, QuestionDataset
from compass.tuning.features import FeatureKey, Features
from compass.tuning.linear_head import fit_linear_head
from compass.tuning.split import RowSplit
from compass.tuning.temperature import fit_temperature
from compass.versions.spec import STATE_FEATURES

_QUESTION_PENALTIES = (0.3, 0.05, 0.01)
_STATE_PENALTIES = (0.01,)  # from a fifth of this to five times it, accuracy hardly changes
_MAX_HUMAN_WEIGHT = 5.0

Method = Literal["none", "temperature", "bias", "head", "state head", "encoder head"]
TOKEN_FREE_METHODS = ("encoder head", "state head")


class Targets(NamedTuple):
    weighted: Tensor
    """[rows, options]: each label as a distribution, times its sample weight."""
    split: RowSplit
    is_ordinal: bool

    @classmethod
    def from_rows(cls, rows: Sequence[LabelledRow], split: RowSplit, is_ordinal: bool) -> Targets:
        """Among many model labels, each human label gets a higher sample weight."""
        human_count = sum(row.source is LabelSource.HUMAN for row in rows)
        ratio = (len(rows) - human_count) / max(1, human_count)
        weights = {LabelSource.HUMAN: min(max(1.0, ratio), _MAX_HUMAN_WEIGHT)}
        weighted = [(row.target * weights.get(row.source, 1.0)).tolist() for row in rows]
        return cls(torch.tensor(weighted), split, is_ordinal)

    @classmethod
    def from_dataset(cls, dataset: QuestionDataset) -> Targets:
        split = RowSplit.from_rows(dataset.rows, dataset.has_tuned_teacher)
        return cls.from_rows(dataset.rows, split, dataset.question.type == "score")

    def take_first(self, row_count: int) -> Targets:
        return Targets(self.weighted[:row_count], self.split.take_first(row_count), self.is_ordinal)


class Candidate(NamedTuple):
    method: Method
    feature_key: FeatureKey | None = None
    penalty: float = 0.0
    prior_weight: float = 0.0
    """Of an encoder head's option texts."""

    def fit(self, features: Features, targets: Targets, mask: Tensor) -> LinearHead:
        if self.method == "temperature":  # fitted afterwards, as for every method
            return LinearHead(1.0, torch.zeros(features.base_scores.shape[1]), None)
        base_scores, hidden_states = self.select_inputs(features, mask)
        head = fit_linear_head(
            base_scores, hidden_states, targets.weighted[mask], self.penalty, targets.is_ordinal
        )
        if self.method == "state head" and hidden_states is not None:
            return head._replace(region=fit_region(hidden_states[:, 0]))
        return head

    def select_inputs(self, features: Features, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        key = self.feature_key
        return features.base_scores[mask], features.hidden_states[key][mask] if key else None


Predictions = dict[Candidate, Tensor]
"""Each candidate's out-of-fold scores, [rows, options]."""


class Selection(NamedTuple):
    candidate: Candidate
    temperature: float
    held_out_scores: Tensor
    """Each row's scores from a head that was fitted, selected and calibrated on other folds."""


def cross_validate(
    features: Features,
    targets: Targets,
    progress: Callable[[int, int], None] = lambda done_count, total: None,
) -> Predictions:
    candidates: list[Candidate] = []
    if not any(key.feature in STATE_FEATURES for key in features.hidden_states):
        candidates += [Candidate("temperature"), Candidate("bias")]
    for key in features.hidden_states:
        if key.feature in STATE_FEATURES:
            candidates += [Candidate("state head", key, penalty) for penalty in _STATE_PENALTIES]
        else:
            candidates += [Candidate("head", key, penalty) for penalty in _QUESTION_PENALTIES]
    predictions = {}
    for done_count, candidate in enumerate(candidates):
        progress(done_count, len(candidates))
        predictions[candidate] = scores = torch.empty_like(features.base_scores)
        for fold in targets.split.iterate_folds():
            head = candidate.fit(features, targets, fold.fitting)
            inputs = candidate.select_inputs(features, fold.held_out)
            scores[fold.held_out] = head.compute_scores(*inputs)
    return predictions


def select_candidate(predictions: Predictions, targets: Targets) -> Selection:
    """Selection is a fit too, so each fold is scored by the candidate that the others select."""
    held_out_scores = torch.empty_like(targets.weighted)
    for fold in targets.split.iterate_folds():
        candidate, temperature = _select_cheapest(predictions, targets, fold.calibration)
        held_out_scores[fold.held_out] = predictions[candidate][fold.held_out] / temperature
    candidate, temperature = _select_cheapest(predictions, targets, targets.split.calibration_mask)
    if candidate.method == "none":
        held_out_scores = predictions[candidate]
    return Selection(candidate, temperature, held_out_scores)


def is_token_free_head_clearly_best(predictions: Predictions, targets: Targets) -> bool:
    """Return whether an encoder head or a state head beats all else by two standard errors."""
    results = _fit_temperatures(predictions, targets, targets.split.calibration_mask)
    token_free = _find_best(results, [c for c in results if c.method in TOKEN_FREE_METHODS])
    runner_up = _find_best(results, [c for c in results if c.method not in TOKEN_FREE_METHODS])
    margin = results[runner_up].losses - results[token_free].losses
    return bool(margin.mean() > 2 * _compute_standard_error(margin))


def get_best_by_method(predictions: Predictions, targets: Targets) -> dict[Method, Tensor]:
    """Return the calibrated out-of-fold scores of each method's best candidate."""
    results = _fit_temperatures(predictions, targets, targets.split.calibration_mask)
    methods = dict.fromkeys(candidate.method for candidate in results)
    best = (_find_best(results, [c for c in results if c.method == method]) for method in methods)
    return {c.method: predictions[c] / results[c].temperature for c in best}


def compute_losses(scores: Tensor, targets: Tensor) -> Tensor:
    """Return each row's KL divergence. The labels' entropy would only widen a standard error."""
    log_ratios = F.log_softmax(scores, 1) + targets.sum(1, keepdim=True).log()
    return F.kl_div(log_ratios, targets, reduction="none").sum(1)


class _Calibration(NamedTuple):
    temperature: float
    losses: Tensor
    """The log loss of each row at that temperature."""


def _fit_temperatures(
    predictions: Predictions, targets: Targets, mask: Tensor
) -> dict[Candidate, _Calibration]:
    results, weighted = {}, targets.weighted[mask]
    for candidate, all_scores in predictions.items():
        scores, is_fixed = all_scores[mask], candidate.method == "none"
        temperature = 1.0 if is_fixed else fit_temperature(scores.numpy(), weighted.numpy())
        losses = compute_losses(scores / temperature, weighted)
        results[candidate] = _Calibration(temperature, losses)
    return results


def _select_cheapest(
    predictions: Predictions, targets: Targets, mask: Tensor
) -> tuple[Candidate, float]:
    """Return the cheapest candidate within one standard error of the minimum log loss.

    Encoder heads are cheapest, then state heads from the lowest layer up. All others cost the
    question's tokens, so the simplest of them wins unless a paired comparison separates it from
    the best.
    """
    results = _fit_temperatures(predictions, targets, mask)
    best = _find_best(results, list(results))
    min_losses = results[best].losses
    token_free = (c for c in results if c.method in TOKEN_FREE_METHODS)
    layers = {c: c.feature_key.layer if c.feature_key else 0 for c in token_free}
    for layer in sorted(set(layers.values())):
        candidate = _find_best(results, [c for c in layers if layers[c] == layer])
        excess = results[candidate].losses.mean() - min_losses.mean()
        if excess <= _compute_standard_error(min_losses):
            return candidate, results[candidate].temperature
    for candidate in (c for c in results if c.feature_key is None and c not in layers):
        excess = results[candidate].losses - min_losses
        if excess.mean() <= _compute_standard_error(excess):
            return candidate, results[candidate].temperature
    return best, results[best].temperature


def _find_best(results: dict[Candidate, _Calibration], candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: results[candidate].losses.mean().item())


def _compute_standard_error(values: Tensor) -> Tensor:
    return values.std() / len(values) ** 0.5
