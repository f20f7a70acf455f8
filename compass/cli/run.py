"""`compass run`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from compass.cli import options
from compass.cli.terminal import JsonFlag, print_json, sanitize_text, show_progress, stderr, stdout
from compass.data.tables.options import InputOptions
from compass.errors import UsageError

if TYPE_CHECKING:
    from compass.bulk.summary import RunSummary

EXIT_ROWS_FAILED = 3


@options.with_input_options
def run(
    source: Annotated[
        str,
        Argument(
            metavar="INPUT",
            help="A CSV, TSV, text, xlsx, JSON or Parquet file, a directory or a quoted glob, as "
            "a path or an s3:// or gs:// URL.",
        ),
    ],
    *,
    questions: Annotated[
        Path | None, Option(help="The questions by id, in YAML or JSON. A log needs none.")
    ] = None,
    output: Annotated[
        str,
        Option(
            metavar="PATH",
            help="The .jsonl, .csv, .tsv, .xlsx or .parquet to write, or a directory for a Parquet "
            "dataset, as a path or a URL.",
        ),
    ],
    input_options: InputOptions,
    model: options.Model = "compass-latest",
    url: options.Url = None,
    fallback_url: options.FallbackUrl = None,
    concurrency: Annotated[
        int, Option(min=1, max=1024, help="With --url, the most requests in flight.")
    ] = 32,
    least_sure: Annotated[
        int,
        Option(min=0, metavar="N", help="Also list the N least sure rows in a file, to label."),
    ] = 0,
    allow_untuned: options.AllowUntuned = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the output, but keep its corrections.")
    ] = False,
    ray_address: Annotated[
        str | None,
        Option(
            metavar="ADDRESS", help="Write a dataset on this Ray cluster: HOST:PORT, auto or local."
        ),
    ] = None,
    actors: Annotated[
        int | None, Option(min=1, help="On Ray. Default: one for each GPU or group of cores.")
    ] = None,
    actor_cpus: Annotated[int | None, Option(min=1, help="On Ray, the cores of an actor.")] = None,
    part_rows: Annotated[
        int | None,
        Option(min=1, help="The most rows in a part of a dataset. Default: up to 10000."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer the same questions for every row of a file, or replay a log of requests.

    If it is interrupted, the same command resumes from its last row. A row that fails gets its
    error, the rest continue, and the exit status is 3. Examples:

    \b
    compass run tickets.csv --questions questions.yaml --state-column text --output answers.csv
    compass run calls.jsonl --output replayed.jsonl
    compass run s3://data/tickets --questions q.yaml --output s3://data/answers --ray-address auto
    """
    from compass.deciders.resolution import ModelReference

    reference = ModelReference.from_string(model, url, fallback_url)
    is_dataset = _is_dataset(output, ray_address)
    _reject_unused_flags(not ray_address, "--ray-address", actors=actors, actor_cpus=actor_cpus)
    _reject_unused_flags(not is_dataset, "a directory as --output", part_rows=part_rows)
    _reject_unused_flags(is_dataset, "a single file as --output", least_sure=least_sure)
    with show_progress() as progress:
        common: dict[str, Any] = {"options": input_options, "progress": progress}
        common |= {"allow_untuned": allow_untuned, "overwrite": overwrite}
        if is_dataset:
            from compass.bulk.dataset.executor import Executor, load_ray_function
            from compass.bulk.dataset.run import run_dataset
            from compass.deciders.pinned import PinnedModel

            def pin_model(executor: Executor) -> PinnedModel:
                return PinnedModel.from_reference(executor.resolve_latest(reference), concurrency)

            if ray_address:
                open_executor = load_ray_function("open_executor")
                common["open_executor"] = partial(open_executor, ray_address, actors, actor_cpus)
            summary = run_dataset(
                source, questions, output, pin_model, part_rows=part_rows, **common
            )
        else:
            from compass.bulk.run import run_file
            from compass.bulk.staging import run_staged

            def run_locally(input_path: Path, output_path: Path, upload: Any) -> RunSummary:
                open_decider = partial(reference.open_decider, concurrency=concurrency)
                common.update(least_sure=least_sure, upload_output=upload)
                return run_file(input_path, questions, output_path, open_decider, **common)

            summary = run_staged(source, output, run_locally)
    if as_json:
        print_json(asdict(summary))
    else:
        for line in _format_summary(summary):
            stdout.print(sanitize_text(line), soft_wrap=True)
    if summary.failed:
        first = f"The first is {summary.first_error}"
        stderr.print(sanitize_text(f"{summary.failed} failed: see compass_error. {first}"))
        if summary.to_ask_again:
            stderr.print(f"The same command asks {summary.to_ask_again} of them again.")
        raise Exit(EXIT_ROWS_FAILED)


def _is_dataset(output: str, ray_address: str | None) -> bool:
    """A dataset's name ends in a slash, or has no suffix. On Ray, `.parquet` also names one."""
    suffix = "" if output.endswith("/") else Path(output).suffix.lower()
    if ray_address and suffix not in ("", ".parquet"):
        raise UsageError(f"On Ray the output is a directory of Parquet files (got {output}).")
    return bool(ray_address) or not suffix


def _reject_unused_flags(is_unused: bool, requirement: str, **values: int | None) -> None:
    for name, value in values.items():
        if is_unused and value:
            raise UsageError(f"--{name.replace('_', '-')} requires {requirement}.")


def _format_summary(summary: RunSummary) -> list[str]:
    resumed = f", resuming after {summary.resumed}" if summary.resumed else ""
    lines = [
        f"{summary.model} answered {summary.rows - summary.failed} of {summary.rows} rows "
        f"in {summary.seconds:.1f} s{resumed}. Wrote {summary.output}."
    ]
    for coverage in summary.thresholds:
        counts = f"{coverage.question}: {coverage.cleared} of {coverage.answered} answers"
        target = f"a target of {100 * (coverage.target or 0):g}% {coverage.measure}"
        origin = f", which tune chose for {target}" if coverage.target else ""
        lines.append(f"{counts} clear the threshold of {coverage.threshold:g}{origin}.")
    if summary.least_sure:
        lines.append(f"The least sure rows are in {summary.least_sure}.")
    return lines
