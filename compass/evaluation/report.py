"""The report: one HTML page that needs no script, no other file and no network."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from compass.data.formats.atomic import write_atomically
from compass.errors import UsageError
from compass.evaluation import diagnostics, report_tables, tables
from compass.evaluation.aggregation import select_decidable
from compass.evaluation.breakdown import QuestionBreakdown, Series, build_breakdowns
from compass.evaluation.cascade import tables as cascade_tables
from compass.evaluation.comparison import (
    Comparison,
    Pair,
    compare_runs,
    find_changed_pairs,
    get_effect,
    pair_answers,
)
from compass.evaluation.evaluate import Evaluation
from compass.evaluation.predictions import collect_answers, truncate_content

_SIGNATURE = '<!doctype html>\n<meta name="generator" content="compass eval">\n'
_MAX_CHARTED_QUESTIONS = 30


@dataclass(frozen=True)
class Finding:
    comparison: Comparison
    changed_pairs: list[Pair]
    recall_regressions: list[str]


def check_report_path(path: Path) -> None:
    """Only an earlier report, known by its first lines, may be replaced."""
    directory = Path(os.path.realpath(path)).parent
    if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
        raise UsageError(f"The report cannot be written: {directory} is not a writable directory.")
    if path.exists() and not _is_report(path):
        raise UsageError(f"{path} exists and is not a Compass report. Choose another name.")


def write_report(evaluation: Evaluation, path: Path, sources: Sequence[Path] = ()) -> None:
    """Write the page atomically.

    It quotes the cases, so its permissions are no wider than those of `sources`, or of the
    report that it replaces.
    """
    page = render_report(evaluation).encode(errors="replace")
    check_report_path(path)
    with write_atomically(path, sources) as temp_path:
        temp_path.write_bytes(page)


def render_report(evaluation: Evaluation) -> str:
    overall_series = [
        Series(number, model_run.name, answers, select_decidable(answers, None))
        for number, model_run in enumerate(evaluation.model_runs)
        if (answers := collect_answers(model_run.case_results))
    ]
    breakdowns = build_breakdowns(evaluation)
    environment = Environment(
        loader=PackageLoader("compass.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["excerpt"] = truncate_content
    environment.globals.update(
        tables=tables,
        report_tables=report_tables,
        cascade_tables=cascade_tables,
        diagnostics=diagnostics,
        get_effect=get_effect,
        measure=evaluation.measure,
    )
    return _SIGNATURE + environment.get_template("report.html").render(
        evaluation=evaluation,
        findings=_build_findings(evaluation, breakdowns),
        overall_series=overall_series,
        breakdowns=breakdowns,
        largest_first=sorted(breakdowns, key=lambda each: -len(each.all_series[0].answers)),
        max_charted_count=_MAX_CHARTED_QUESTIONS,
    )


def _build_findings(
    evaluation: Evaluation, breakdowns: Sequence[QuestionBreakdown]
) -> list[Finding]:
    """Compare each model with the first, and then the best two if neither is the first."""
    runs = evaluation.model_runs

    def build_finding(comparison: Comparison, old: int, new: int) -> Finding:
        pairs = pair_answers(runs[old].case_results, runs[new].case_results)
        regressions = report_tables.format_recall_regressions(breakdowns, new) if old == 0 else []
        return Finding(comparison, find_changed_pairs(pairs), regressions)

    findings = [
        build_finding(comparison, 0, number)
        for number, comparison in enumerate(evaluation.comparisons, 1)
    ]
    accuracies = {
        number: model.overall.summary.accuracy
        for number, model in enumerate(evaluation.models)
        if model.overall.summary
    }
    best = heapq.nlargest(2, accuracies, key=accuracies.__getitem__)
    if len(best) == 2 and 0 not in best:
        new, old = best
        findings.insert(0, build_finding(compare_runs(runs[old], runs[new]), old, new))
    return findings


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()
