"""A table stored as a directory of part files, with Hive partitions such as `year=2026/`."""

from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

from compass.errors import UsageError

INCOMPLETE_MARKER = "part-0-INCOMPLETE.parquet"
"""Named like the first part, but invalid, so that every reader rejects an unfinished output."""
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_TRANSACTION_LOGS = ("_delta_log", ".hoodie")


def list_parts(directory: Path) -> list[Path]:
    """Return the files at any depth, sorted."""
    parts = []
    for path in sorted(directory.iterdir()):
        if is_data_entry(directory, path.name):
            parts += list_parts(path) if path.is_dir() else [path]
    return parts


def is_data_entry(directory: object, name: str) -> bool:
    """Names that start with `_` or `.` are metadata. Raise if one invalidates the directory."""
    if name in _TRANSACTION_LOGS:
        raise UsageError(
            f"{directory} has the transaction log {name}, so its files may contain "
            "deleted rows. Export the table as plain Parquet."
        )
    if name == INCOMPLETE_MARKER:
        raise UsageError(f"{directory} is the output of an unfinished run. Resume that run first.")
    return not name.startswith(("_", "."))


def parse_partitions(directory: PurePath, part: PurePath) -> dict[str, str | None]:
    """Return the columns in the path of `part`. Values are strings, so that `007` stays so."""
    pairs = (name.split("=", 1) for name in part.parent.relative_to(directory).parts if "=" in name)
    return {unquote(k): None if v == _NULL_PARTITION else unquote(v) for k, v in pairs}


def add_partitions(cells: dict[str, Any], partitions: dict[str, str | None]) -> dict[str, Any]:
    """A column in the file takes precedence."""
    return cells | {name: value for name, value in partitions.items() if name not in cells}
