"""The options that several commands share, and the mapping from parameters to flags."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from compass.cli.terminal import stdout
from compass.data.formats.delimited import Quoting
from compass.data.tables.options import InputOptions
from compass.errors import UsageError

Cases = Annotated[list[Path], Argument(help="Labelled cases, logs, or tables with --questions.")]
Questions = Annotated[Path | None, Option(help="A file of questions, YAML or JSON.")]
Model = Annotated[
    str, Option(help="A version's name, directory or hub id; with --url, a name served there.")
]
Url = Annotated[str | None, Option(help="Use this server, with the key in COMPASS_API_KEY.")]
FallbackUrl = Annotated[
    str | None, Option(help="The server that a cascade may send its unsure questions to.")
]
AllowUntuned = Annotated[
    bool, Option("--allow-untuned", help="Continue if a question is not worded as it was tuned.")
]
Base = Annotated[str, Option(help="The version to start from: a name, directory or hub id.")]
Name = Annotated[str, Option(help="The new version's name, compass-X.Y.Z.")]
VersionDirectory = Annotated[Path, Option(help="The version directory to write.")]

FLAGS = {
    "actor_cpus": "--actor-cpus",
    "allow_untuned": "--allow-untuned",
    "encoder": "--encoder",
    "encoding": "--encoding",
    "extra_header_rows": "--extra-header-rows",
    "fallback": "--fallback",
    "fallback_url": "--fallback-url",
    "footer_rows": "--footer-rows",
    "header_line": "--header-line",
    "html_columns": "--html-column",
    "id_column": "--id-column",
    "label_columns": "--label-column ID=COLUMN",
    "output": "--output",
    "overwrite": "--overwrite",
    "questions": "--questions",
    "quoting": "--quoting",
    "ray_address": "--ray-address",
    "records": "--records",
    "request_column": "--request-column",
    "state_columns": "--state-column",
    "tag_column": "--tag-column",
    "unlabelled": "--unlabelled",
}
_PARAMETER = re.compile(rf"`({'|'.join(FLAGS)})=(?:True|'?([^'`]*)'?)`")


def translate_parameters(message: str) -> str:
    """Replace each parameter in a library error, such as `encoding='cp1252'`, with its flag."""
    return _PARAMETER.sub(lambda match: f"{FLAGS[match[1]]} {match[2] or ''}".strip(), message)


def _parse_input_options(
    state_column: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="A column that holds the state, or a path such as ticket.body. Repeat it for "
            "several. Default: the whole row.",
        ),
    ] = None,
    label_column: Annotated[
        list[str] | None,
        Option(
            metavar="ID=COLUMN",
            help="The column of a question's labels. Default: the one named as its id.",
        ),
    ] = None,
    tag_column: Annotated[
        str | None,
        Option(metavar="COLUMN", help="A column of tags, such as a;b, that are ids of nouls."),
    ] = None,
    id_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The column that identifies a row. Default: id.")
    ] = None,
    html_column: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column of HTML, which the model reads as text."),
    ] = None,
    unlabelled: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A text that means no label, such as N/A.")
    ] = None,
    encoding: Annotated[
        str | None, Option(help="Of a table with no byte-order mark, such as cp1252.")
    ] = None,
    quoting: Annotated[
        str | None,
        Option(metavar="STYLE", help="Of CSV and TSV: double, backslash (Spark's) or none."),
    ] = None,
    header_line: Annotated[
        int | None, Option(metavar="N", help="The line of the column names, counted from 1.")
    ] = None,
    extra_header_rows: Annotated[
        int | None, Option(metavar="N", help="Skip N rows below the column names.")
    ] = None,
    footer_rows: Annotated[
        int | None, Option(metavar="N", help="Skip the last N non-empty rows.")
    ] = None,
    records: Annotated[
        str | None, Option(metavar="PATH", help="In JSON, the array of rows, such as data.items.")
    ] = None,
    request_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Where a log has each request. Default: request.")
    ] = None,
    response_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Where a log has each response.")
    ] = None,
) -> InputOptions:
    label_columns: dict[str, str] = {}
    for pair in label_column or []:
        question_id, _, column = pair.partition("=")
        if not column or label_columns.setdefault(question_id, column) != column:
            raise UsageError(f"--label-column takes ID=COLUMN, once for a question (got {pair!r}).")
    return InputOptions(
        state_columns=state_column or (),
        label_columns=label_columns,
        tag_column=tag_column,
        id_column=id_column,
        html_columns=html_column or (),
        unlabelled=unlabelled or (),
        encoding=encoding,
        quoting=cast("Quoting | None", quoting),  # `InputOptions` validates it
        header_line=header_line,
        extra_header_rows=extra_header_rows,
        footer_rows=footer_rows,
        records=records,
        request_column=request_column,
        response_column=response_column,
    )


def with_input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `input_options` parameter of `command` with the flags that it is parsed from."""
    flags = inspect.signature(_parse_input_options).parameters

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        input_options = _parse_input_options(**{name: arguments.pop(name) for name in flags})
        command(**arguments, input_options=input_options)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, original in inspect.signature(command).parameters.items()
        for parameter in (flags.values() if name == "input_options" else [original])
    ]
    # Typer builds a command's options from these two attributes.
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper


def suggest_comparison(name: str, base: str, output: Path) -> None:
    stdout.print(f"Wrote {name} to {output}. Compare it with its base on other cases:")
    stdout.print(f"  compass eval CASES --model {base} --model {output}", soft_wrap=True)
