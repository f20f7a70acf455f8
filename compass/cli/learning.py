"""`compass learning` and its subcommands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from compass.cli import options
from compass.cli.learning_report import print_changes, print_status
from compass.cli.terminal import JsonFlag, print_json, sanitize_text, stdout
from compass.errors import UsageError

if TYPE_CHECKING:
    from compass.learning.control import LearningDirectory

_HELP = """Inspect and control what `compass serve --learn DIRECTORY` has learned.

These work with or without a running server, which follows within a second. Examples:

\b
compass learning status learned
compass learning pause learned --question team
compass learning rollback learned --question team
compass learning delete learned --questions questions.yaml
compass learning export learned --output log.jsonl
"""
app = Typer(name="learning", help=_HELP, no_args_is_help=True, rich_markup_mode=None)

Directory = Annotated[Path, Argument(help="The directory that --learn names.")]
Names = Annotated[
    list[str] | None,
    Option("--question", help="A question's id, or its key from `status`. It can be repeated."),
]
KeyName = Annotated[str | None, Option(help="Only the questions of the API keys with this name.")]
AllFlag = Annotated[bool, Option("--all", help="Every question.")]


@app.command()
def status(directory: Directory, as_json: JsonFlag = False) -> None:
    """Show each question's state, coverage and audited error."""
    with _open_selection(directory) as (control, _):
        learning_status = control.get_status()
    if as_json:
        print_json(learning_status.model_dump(mode="json"))
    else:
        print_status(learning_status)


@app.command()
def pause(
    directory: Directory,
    names: Names = None,
    questions: options.Questions = None,
    key_name: KeyName = None,
    as_json: JsonFlag = False,
) -> None:
    """Send questions to the teacher, and stop recording them.

    By default, all that are recorded now. A question that first recurs later is still learned.
    """
    with (
        _open_selection(directory, names, questions, key_name) as (control, selected),
        print_changes(control, "paused", as_json),
    ):
        control.pause_questions(selected)


@app.command()
def resume(
    directory: Directory,
    names: Names = None,
    questions: options.Questions = None,
    key_name: KeyName = None,
    as_json: JsonFlag = False,
) -> None:
    """Resume paused questions, by default all, with the heads that they had."""
    with (
        _open_selection(directory, names, questions, key_name) as (control, selected),
        print_changes(control, "resumed", as_json),
    ):
        control.resume_questions(selected)


@app.command()
def rollback(
    directory: Directory,
    names: Names = None,
    questions: options.Questions = None,
    key_name: KeyName = None,
    selects_all: AllFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Return questions to their previous head, or else to the teacher. Learning continues."""
    _check_selection(bool(names or questions or key_name), selects_all)
    with (
        _open_selection(directory, names, questions, key_name) as (control, selected),
        print_changes(control, "rolled_back", as_json),
    ):
        control.roll_back_questions(selected)


@app.command()
def delete(
    directory: Directory,
    names: Names = None,
    questions: options.Questions = None,
    key_name: KeyName = None,
    selects_all: AllFlag = False,
    request_id: Annotated[
        str | None,
        Option(help="Instead, delete one request's states and labels. Heads do not change."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Permanently delete questions' states, labels, heads and versions."""
    has_selection = bool(names or questions or key_name)
    if request_id is None:
        _check_selection(has_selection, selects_all)
    elif has_selection or selects_all:
        raise UsageError("Give either --request-id or the questions to delete, not both.")
    with _open_selection(directory, names, questions, key_name) as (control, selected):
        if request_id is None:
            with print_changes(control, "deleted", as_json):
                control.delete_questions(selected)
        elif state_count := control.delete_request(request_id):
            _print_count(f"Deleted from {request_id}", "state", state_count, as_json)
        else:
            raise UsageError(f"{directory} has no data of the request {request_id!r}.")


@app.command()
def export(
    directory: Directory,
    output: Annotated[Path, Option(help="The JSON Lines file to write.")],
    names: Names = None,
    questions: options.Questions = None,
    key_name: KeyName = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write labelled cases for `eval` and `tune`, with the audit rows marked."""
    if output.resolve().is_relative_to(directory.resolve()):
        raise UsageError(f"--output must be outside the learning directory {directory}.")
    if not output.resolve().parent.is_dir() or (output.exists() and not output.is_file()):
        raise UsageError(f"--output must be a file in an existing directory (got {output}).")
    if output.exists() and not overwrite:
        raise UsageError(f"{output} exists. Pass --overwrite to replace it.")
    with _open_selection(directory, names, questions, key_name) as (control, selected):
        _print_count(f"Wrote to {output}", "case", control.export_log(output, selected), as_json)


def _check_selection(has_selection: bool, selects_all: bool) -> None:
    """A command that cannot be undone has no default selection."""
    if has_selection == selects_all:
        raise UsageError("Give either --question, --questions or --key-name, or else --all.")


@contextmanager
def _open_selection(
    directory: Path,
    names: list[str] | None = None,
    questions_path: Path | None = None,
    key_name: str | None = None,
) -> Iterator[tuple[LearningDirectory, list[int]]]:
    from compass.data.tables.options import InputOptions
    from compass.data.tables.questions import load_questions
    from compass.learning.control import LearningDirectory

    questions, _ = load_questions(questions_path, InputOptions())
    with LearningDirectory(directory) as control:
        selected = control.select_questions(names or (), questions, key_name)
        if key_name is not None and not selected:
            raise UsageError(f"{directory} has no question of the key name {key_name!r}.")
        yield control, selected


def _print_count(prefix: str, noun: str, count: int, as_json: bool) -> None:
    from compass.data.formats.text import format_count

    if as_json:
        print_json({f"{noun}_count": count})
    else:
        stdout.print(sanitize_text(f"{prefix}: {format_count(count, noun)}."), soft_wrap=True)
