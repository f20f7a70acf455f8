"""Measures a cascade's fallback alone, by asking it only the questions that were not escalated."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from compass.data.labels.case import Case
from compass.deciders.base import Decider
from compass.deciders.resolution import ModelReference, ResolvedModel
from compass.evaluation.predictions import CaseResult, ModelRun, run_model
from compass.evaluation.selection import select_questions
from compass.progress import ProgressCallback


def resolve_fallbacks(
    references: Sequence[ModelReference], models: Sequence[ResolvedModel], fallback_url: str | None
) -> dict[int, ResolvedModel]:
    """Return the fallback of each cascade in `models`, by the cascade's index.

    A fallback at a URL is omitted unless `fallback_url` or one of `references` names its server.
    """
    addresses = {str(r.address): r.address for r in references if r.address}
    fallbacks = {}
    for index, (reference, model) in enumerate(zip(references, models, strict=True)):
        if not (info := model.fallback):
            continue
        fallback = reference.find_fallback(info, fallback_url)
        if fallback is None and info.url in addresses:
            fallback = ModelReference(info.name, addresses[info.url])
        if fallback:
            fallbacks[index] = fallback.resolve_model()
    return fallbacks


def run_fallback_alone(
    fallback: ResolvedModel,
    open_decider: Callable[[ResolvedModel], Decider],
    cascade_run: ModelRun,
    progress: ProgressCallback,
) -> ModelRun:
    """Merge the escalated answers of `cascade_run` with the answers to the other questions.

    Only whole cases are timed. If every question was escalated, `open_decider` is not called.
    """
    cascade_results = cascade_run.case_results
    remainders = [_remove_escalated(result) for result in cascade_results]
    pending = [(c, r) for c, r in zip(remainders, cascade_results, strict=True) if c is not None]
    new_results = iter(list[CaseResult]())
    if pending:
        cases = [case for case, _ in pending]
        split_indices = {i for i, (_, result) in enumerate(pending) if result.escalated_ids}
        model_run = run_model(open_decider(fallback), "", cases, progress, split_indices)
        new_results = iter(model_run.case_results)
    case_results = [
        _merge_results(result, CaseResult(result.case) if case is None else next(new_results))
        for case, result in zip(remainders, cascade_results, strict=True)
    ]
    return ModelRun(fallback.name, fallback.source, case_results, fallback.tuned)


def _remove_escalated(result: CaseResult) -> Case | None:
    """Return None if no question remains."""
    case = result.case
    if not result.escalated_ids:
        return case
    if not (names := case.labels.keys() - result.escalated_ids):
        return None
    labels = {name: label for name, label in case.labels.items() if name in names}
    return replace(case, request=select_questions(case.request, names), labels=labels)


def _merge_results(cascade_result: CaseResult, remainder: CaseResult) -> CaseResult:
    case = cascade_result.case
    if remainder.error is not None or not cascade_result.escalated_ids:
        return replace(remainder, case=case)
    answers = {a.question_id: a for a in (*cascade_result.answers, *remainder.answers)}
    token_counts = cascade_result.fallback_tokens, remainder.input_tokens
    return CaseResult(
        case,
        [replace(answers[name], case=case, escalated=False) for name in case.labels],
        input_tokens=sum(token_counts),
        max_overcounted_tokens=min(token_counts),
    )
