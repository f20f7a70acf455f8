"""`compass eval`."""

from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from compass.cli import options
from compass.cli.terminal import JsonFlag, print_json, sanitize_text, show_progress, stderr, stdout
from compass.data.tables.options import InputOptions

if TYPE_CHECKING:
    from compass.evaluation.evaluate import Evaluation
    from compass.evaluation.tables import TextTable

_MAX_LISTED = 10


@options.with_input_options
def eval(
    cases: Annotated[
        list[Path] | None,
        Argument(
            help="Labelled cases, logs, or tables with --questions. Default: the packaged checks."
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            help="A version's name or directory, or NAME@URL for one on a server. Repeat it to "
            "compare each with the first. Default: compass-latest."
        ),
    ] = None,
    url: Annotated[
        str | None, Option(help="A System One server, for every model that names none.")
    ] = None,
    fallback_url: options.FallbackUrl = None,
    compare_fallback: Annotated[
        bool,
        Option(help="Ask a cascade's fallback what the heads answered, to measure it alone."),
    ] = True,
    report: Annotated[
        Path | None, Option(help="An HTML page to write. It replaces only an earlier report.")
    ] = None,
    questions: options.Questions = None,
    *,
    input_options: InputOptions,
    allow_untuned: options.AllowUntuned = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure accuracy, calibration and latency on labelled cases.

    With no file, it checks a version against the scores on its card. The exit status is 1 if it
    falls short of them, or if any case failed. Examples:

    \b
    compass eval --model compass-1.6.0
    compass eval cases.jsonl --report report.html
    compass eval tickets.csv --questions questions.yaml --state-column body
    compass eval cases.jsonl --model compass-1.6.0 --model versions/1.3.0
    compass eval cases.jsonl --url http://127.0.0.1:8000
    compass eval cases.jsonl --model compass-1.6.0 \\
        --model jev-latest@https://api.typesafe.ai
    """
    from compass.api.labelled import evaluate
    from compass.evaluation import tables

    with show_progress() as report_progress:
        evaluation = evaluate(
            cases or None,
            questions,
            models=model or (),
            url=url,
            fallback_url=fallback_url,
            compare_fallback=compare_fallback,
            report=report,
            allow_untuned=allow_untuned,
            progress=report_progress,
            **vars(input_options),
        )
    if as_json:
        print_json(evaluation.as_json())
    else:
        _print_evaluation(evaluation)
    if report:
        stderr.print(f"Wrote {report}.")
    errors = [
        f"{metrics.name}: {tables.format_failure_count(metrics)}"
        for metrics in evaluation.models
        if metrics.failures
    ]
    errors += [
        tables.format_card_conclusion(c) for c in evaluation.checks if c.has_own_card and c.short
    ]
    for error in errors:
        stderr.print(sanitize_text(f"Error: {error}"))
    if errors:
        raise Exit(1)


def _print_evaluation(evaluation: Evaluation) -> None:
    from compass.evaluation import tables
    from compass.evaluation.cascade import tables as cascade_tables

    for line in tables.format_caveats(evaluation):
        stdout.print(sanitize_text(line), end="\n\n")
    for metrics, check in zip_longest(evaluation.models, evaluation.checks):
        _print_heading(f"{metrics.name} ({metrics.source})")
        if check:
            _print_table(tables.build_kind_table(check))
            _print_heading(tables.format_card_conclusion(check))
        else:
            for build_table in (
                tables.build_quality_table,
                tables.build_threshold_table,
                tables.build_task_table,
            ):
                _print_table(build_table(metrics, evaluation.measure))
        _print_table(tables.build_failure_table(metrics, _MAX_LISTED))
    for cascade in evaluation.cascades:
        _print_heading(f"{cascade.model}: a cascade to {cascade.fallback}")
        _print_table(cascade_tables.build_budget_table(cascade))
        _print_table(cascade_tables.build_fallback_table(cascade, evaluation.measure))
        _print_table(cascade_tables.build_cost_table(cascade))
        saving = cascade_tables.format_saving(cascade, evaluation.measure)
        _print_heading(f"{cascade_tables.format_budget_finding(cascade)} {saving}")
    for comparison in evaluation.comparisons:
        _print_heading(f"{comparison.candidate} against {comparison.baseline}")
        _print_table(tables.build_change_table(comparison, _MAX_LISTED))
        _print_table(tables.build_difference_table(comparison, evaluation.measure))
        _print_heading(tables.format_conclusion(comparison, evaluation.measure))


def _print_heading(text: str) -> None:
    stdout.print(sanitize_text(text), style="bold", end="\n\n")


def _print_table(table: TextTable) -> None:
    from rich import box
    from rich.table import Table

    if not table.rows:
        return
    grid = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, title in enumerate(table.columns):
        is_text = index < table.text_column_count
        grid.add_column(
            title, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold"
        )
    for section in (table.rows, table.totals):
        for row in section:
            grid.add_row(*map(sanitize_text, row))
        grid.add_section()
    stdout.print(grid)
    if table.note:
        stdout.print(sanitize_text(table.note), style="dim")
    stdout.print()
