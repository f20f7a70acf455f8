"""`tune` and `evaluate`: what the commands of those names do, for files and for DataFrames."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compass.api.dataframes import convert_dataframe, is_pandas
from compass.contract.request import LATEST
from compass.data.labels.case import Case
from compass.data.labels.cases import read_cases
from compass.data.tables.options import InputOptions
from compass.data.tables.table import InMemoryTable
from compass.deciders.resolution import ModelReference
from compass.errors import UsageError
from compass.evaluation.checks import CASE_FILES
from compass.progress import ProgressCallback, ignore_progress
from compass.versions.encoders import DEFAULT_ENCODER, ENCODERS, pin_encoder
from compass.versions.spec import DEFAULT_ERROR_BUDGET
from compass.versions.version import find_version

if TYPE_CHECKING:
    import pandas

    from compass.evaluation.evaluate import Evaluation
    from compass.tuning.run import Tuning

type PathOrName = str | os.PathLike[str]
type Rows = "PathOrName | pandas.DataFrame"
type Questions = PathOrName | Mapping[str, Any] | None


def tune(
    cases: Rows | Sequence[Rows],
    questions: Questions = None,
    *,
    base: PathOrName,
    name: str,
    output: PathOrName,
    teacher: PathOrName | None = None,
    encoder: PathOrName | None = None,
    fallback: PathOrName | None = None,
    error_budget: float | None = None,
    accuracy: float = 0.95,
    allow_untuned: bool = False,
    progress: ProgressCallback = ignore_progress,
    **input_options: Any,
) -> Tuning:
    """Fit each question's answers to the labels, and write the version directory `output`.

    A `teacher` is a version or `NAME@URL`. It labels whatever humans have not, and its answers are
    cached beside `output`. `encoder` is a sentence encoder or "none", and defaults to the base's,
    or else to "english". With a `fallback`, which is named as a teacher is, the version is a
    cascade with `error_budget` (default 0.02). `input_options` are those of `InputOptions`.
    """
    if not 0 < accuracy < 1:
        raise UsageError(f"The accuracy is between 0 and 1, such as 0.95 (got {accuracy:g}).")
    if error_budget is not None and fallback is None:
        raise UsageError("An error budget applies to a cascade, so it needs `fallback=`.")
    parsed_cases = _read_sources(
        _resolve_sources(cases), questions, input_options, keep_unlabelled=teacher is not None
    )
    base_version, output_directory = find_version(os.fspath(base)), Path(output)
    # A teacher may take hours or cost money, so these mistakes are found before it is asked.
    from compass.tuning import run
    from compass.tuning.cascade import FallbackModel

    run.check_base(base_version, name, output_directory)
    encoder_source = base_version.spec.encoder or ENCODERS[DEFAULT_ENCODER]
    if encoder is not None and encoder != "none":
        encoder_source = pin_encoder(os.fspath(encoder))
    fallback_model = None
    if fallback is not None:
        reference = ModelReference.from_string(os.fspath(fallback))
        budget = DEFAULT_ERROR_BUDGET if error_budget is None else error_budget
        fallback_model = FallbackModel.from_reference(reference, budget)
    teacher_heads = []
    if teacher is not None:
        from compass.tuning.teacher import generate_pseudo_labels

        run.check_state_counts(parsed_cases, base_version)
        resolved = ModelReference.from_string(os.fspath(teacher)).resolve_model()
        if not allow_untuned:
            resolved.check_wording(case.request for case in parsed_cases)
        parsed_cases = generate_pseudo_labels(
            parsed_cases, resolved, output_directory.parent, progress
        )
        # Every soft label is now the teacher's.
        parsed_cases = [
            replace(case, unconfirmed=frozenset(), logged_model="") for case in parsed_cases
        ]
        teacher_heads = resolved.tuned
    return run.tune(
        parsed_cases,
        base_version,
        name,
        output_directory,
        accuracy,
        progress,
        teacher_heads=teacher_heads,
        encoder=None if encoder == "none" else encoder_source,
        fallback=fallback_model,
    )


def evaluate(
    cases: Rows | Sequence[Rows] | None = None,
    questions: Questions = None,
    *,
    models: PathOrName | Sequence[PathOrName] = LATEST,
    url: str | None = None,
    fallback_url: str | None = None,
    compare_fallback: bool = True,
    report: PathOrName | None = None,
    allow_untuned: bool = False,
    progress: ProgressCallback = ignore_progress,
    **input_options: Any,
) -> Evaluation:
    """Evaluate each of `models` on the cases, and compare each later one with the first.

    Without cases it runs the checks that ship with Compass. A model is a version or `NAME@URL`,
    and `url` is the server for every one that names none. `report` is an HTML page to write.
    With `compare_fallback`, a cascade's fallback is also asked the questions that heads answered.
    `input_options` are those of `InputOptions`.
    """
    from compass.evaluation.cascade.fallback import resolve_fallbacks
    from compass.evaluation.evaluate import evaluate as evaluate_cases
    from compass.evaluation.report import check_report_path, write_report

    references = [
        ModelReference.from_string(os.fspath(model), url, fallback_url)
        for model in _to_list(models) or [LATEST]
    ]
    if report is not None:
        check_report_path(Path(report))
    if cases is None and (questions is not None or any(input_options.values())):
        raise UsageError("Name the file of cases that these questions or columns belong to.")
    sources = _resolve_sources(CASE_FILES if cases is None else cases)
    parsed_cases = _read_sources(sources, questions, input_options)
    resolved = [reference.resolve_model() for reference in references]
    fallbacks = resolve_fallbacks(references, resolved, fallback_url) if compare_fallback else {}
    evaluation = evaluate_cases(
        parsed_cases, resolved, progress, allow_untuned=allow_untuned, fallbacks=fallbacks
    )
    if cases is None:
        evaluation = evaluation.add_card_checks([model.name for model in resolved])
    if report is not None:
        write_report(evaluation, Path(report), [s for s in sources if isinstance(s, Path)])
    return evaluation


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _resolve_sources(cases: Any) -> list[Path | InMemoryTable]:
    sources: list[Path | InMemoryTable] = []
    for value in _to_list(cases):
        if isinstance(value, str | os.PathLike):
            sources.append(Path(value))
        elif is_pandas(value) and value.ndim == 2:
            sources.append(convert_dataframe(value))
        else:
            raise UsageError(f"Cases come from a path or a DataFrame (got {type(value).__name__}).")
    if not sources:
        raise UsageError("There are no cases: the list is empty.")
    return sources


def _read_sources(
    sources: Sequence[Path | InMemoryTable],
    questions: Questions,
    input_options: Mapping[str, Any],
    keep_unlabelled: bool = False,
) -> list[Case]:
    source = Path(questions) if isinstance(questions, str | os.PathLike) else questions
    options = InputOptions(**input_options)
    return read_cases(sources, source, options, keep_unlabelled=keep_unlabelled)
