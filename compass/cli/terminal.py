"""Terminal output shared by the commands: consoles, JSON and progress bars."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from compass.progress import ProgressCallback

# Markup is disabled, so that user text in a table or a message is printed literally.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
_LOG_INTERVAL_S = 30


def sanitize_text(text: str) -> str:
    """Replace control characters, so that a file or a server cannot inject escape sequences."""
    return "".join(char if char.isprintable() else " " for char in text)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False))


def print_section(title: str, lines: list[str]) -> None:
    stdout.print(sanitize_text(title), style="bold", soft_wrap=True)
    stdout.print("\n".join(f"  {sanitize_text(line)}" for line in lines), soft_wrap=True)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar on a terminal, and otherwise prints a periodic line."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task, last_print_time = bar.add_task("Loading", total=None), time.monotonic()

        def update_progress(stage: str, done: int, total: int | None) -> None:
            nonlocal last_print_time
            stage = sanitize_text(stage)
            bar.update(task, description=stage, completed=done, total=total)
            if not stderr.is_terminal and time.monotonic() - last_print_time > _LOG_INTERVAL_S:
                stderr.print(f"{stage}: {done}" + (f" of {total}" if total else ""))
                last_print_time = time.monotonic()

        yield update_progress
