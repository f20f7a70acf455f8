"""A whole evaluation: each model in turn, then each later one against the first."""

import gc
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from compass.data.labels.case import Case
from compass.deciders.base import Decider
from compass.deciders.resolution import ResolvedModel
from compass.evaluation.aggregation import ModelMetrics, compute_model_metrics
from compass.evaluation.card import CardCheck, check_card
from compass.evaluation.cascade.fallback import run_fallback_alone
from compass.evaluation.cascade.metrics import CascadeMetrics, compute_cascade_metrics
from compass.evaluation.comparison import Comparison, compare_runs
from compass.evaluation.predictions import ModelRun, run_model
from compass.evaluation.selection import ExcludedCounts, Measure, select_cases
from compass.progress import ProgressCallback, ignore_progress


@dataclass(frozen=True)
class Evaluation:
    model_runs: list[ModelRun] = field(repr=False)
    models: list[ModelMetrics]
    comparisons: list[Comparison]
    measure: Measure
    left_out: ExcludedCounts
    checks: list[CardCheck] = field(default_factory=list)
    """One for each model, if the cases were the packaged checks."""
    cascades: list[CascadeMetrics] = field(default_factory=list)
    """One for each model that is a cascade."""

    @classmethod
    def from_runs(
        cls, model_runs: Sequence[ModelRun], left_out: ExcludedCounts | None = None
    ) -> Evaluation:
        name_counts = Counter(model_run.name for model_run in model_runs)
        named_runs = [
            replace(run, name=f"{run.name} #{number}") if name_counts[run.name] > 1 else run
            for number, run in enumerate(model_runs, 1)
        ]
        has_model_labels = any(case_result.case.soft for case_result in named_runs[0].case_results)
        return cls(
            model_runs=named_runs,
            models=[compute_model_metrics(model_run) for model_run in named_runs],
            comparisons=[compare_runs(named_runs[0], candidate) for candidate in named_runs[1:]],
            measure="agreement" if has_model_labels else "accuracy",
            left_out=left_out or ExcludedCounts(),
            cascades=[compute_cascade_metrics(run) for run in named_runs if run.fallback],
        )

    def add_card_checks(self, version_names: Sequence[str]) -> Evaluation:
        pairs = zip(version_names, self.model_runs, strict=True)
        return replace(self, checks=[check_card(name, model_run) for name, model_run in pairs])

    def as_json(self) -> dict[str, Any]:
        """Fields that are named for accuracy take the name of `measure`."""

        def rename_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name.replace("accuracy", self.measure): value for name, value in fields}

        return {
            "measure": self.measure,
            "left_out": asdict(self.left_out),
            "models": [asdict(metrics, dict_factory=rename_fields) for metrics in self.models],
            "comparisons": [asdict(item, dict_factory=rename_fields) for item in self.comparisons],
            "cascades": [asdict(item, dict_factory=rename_fields) for item in self.cascades],
            "checks": [asdict(check) for check in self.checks],
        }


def evaluate(
    cases: Sequence[Case],
    models: Sequence[ResolvedModel],
    progress: ProgressCallback = ignore_progress,
    *,
    allow_untuned: bool = False,
    fallbacks: Mapping[int, ResolvedModel] | None = None,
) -> Evaluation:
    """`fallbacks` maps the index of a cascade in `models` to the fallback to measure alone."""
    cases, left_out = select_cases(cases)
    if not allow_untuned:
        for model in models:
            model.check_wording(case.request for case in cases)
    runner, fallbacks = _ModelRunner(cases, progress), fallbacks or {}
    model_runs: dict[int, ModelRun] = {}
    alone_runs: dict[tuple[str, str], ModelRun] = {}
    # Cascades run first, so that a fallback that is also in `models` reuses their escalations.
    for index in sorted(range(len(models)), key=lambda index: index not in fallbacks):
        model = models[index]
        if alone_run := alone_runs.get(_get_model_key(model)):
            model_runs[index] = replace(alone_run, source=model.source)
            continue
        model_run = runner.run_model(model)
        if fallback := fallbacks.get(index):
            if (key := _get_model_key(fallback)) not in alone_runs:
                # An escalated answer does not show whether it clears the fallback's own gate.
                has_gate = any(head.has_gate for head in fallback.tuned)
                if has_gate and key in map(_get_model_key, models):
                    alone_runs[key] = runner.run_model(fallback)
                else:
                    alone_runs[key] = runner.run_fallback(fallback, model_run)
            model_run = replace(model_run, fallback_run=alone_runs[key])
        model_runs[index] = model_run
    return Evaluation.from_runs([model_runs[index] for index in range(len(models))], left_out)


def _get_model_key(model: ResolvedModel) -> tuple[str, str]:
    return model.name, model.identity


class _ModelRunner:
    """Runs models on `cases`, with the weights of one model or cascade loaded at a time."""

    def __init__(self, cases: Sequence[Case], progress: ProgressCallback) -> None:
        self._cases, self._progress = cases, progress
        self._decider: Decider | None = None
        self._weights_key: Hashable = None

    def run_model(self, model: ResolvedModel) -> ModelRun:
        # Weights are shared only while a version that has them is open. So the last model stays
        # until the next is open if they have the same weights, and otherwise is unloaded first.
        if self._weights_key not in (None, model.weights_key):
            self._decider = None
            gc.collect()
        model_run = run_model(self._open_decider(model), model.source, self._cases, self._progress)
        return replace(model_run, fallback=model.fallback)

    def run_fallback(self, fallback: ResolvedModel, cascade_run: ModelRun) -> ModelRun:
        """The cascade is still open, so the fallback's weights are not loaded again."""
        return run_fallback_alone(fallback, self._open_decider, cascade_run, self._progress)

    def _open_decider(self, model: ResolvedModel) -> Decider:
        self._progress("Loading", 0, len(self._cases))
        self._decider, self._weights_key = model.open_decider(), model.weights_key
        return self._decider
