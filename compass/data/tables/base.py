"""The interface of a table, wherever its rows are stored."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from compass.data.formats.text import format_values, normalize_name
from compass.errors import UsageError


class FieldNotFoundError(UsageError):
    """The table lacks a requested column, or a path into one."""


class EmptyTableError(UsageError):
    pass


class Row(NamedTuple):
    line_number: int
    cells: dict[str, Any]
    """Strings for CSV and xlsx, and JSON values for JSON Lines and Parquet."""


class BaseTable(ABC):
    path: Path | str
    """Names the table in messages."""
    suffix: str = ""
    """The file format, or an empty string."""
    columns: list[str]
    """Unique names: two columns headed `Labels` become `Labels (1)` and `Labels (2)`."""
    original_names: dict[str, str]
    """The name in the file of each column that was renamed in that way."""
    row_count: int
    files: Sequence[Any] = ()
    is_in_memory = False
    is_json_lines = False
    """Also true for a JSON array, whose rows have the same types."""

    @abstractmethod
    def iter_rows(self) -> Iterator[Row]: ...

    @abstractmethod
    def format_location(self, row: Row) -> str: ...

    def iter_type_samples(self) -> Iterable[dict[str, Any]]:
        """Yield cells with every JSON type of each column, and with its largest integer."""
        return (row.cells for row in self.iter_rows()) if self.is_json_lines else ()

    def find_columns(self, name: str) -> list[str]:
        """Return the columns that equal `name` after `normalize_name`."""
        return self._columns_by_name.get(normalize_name(name), [])

    def get_column(self, name: str, purpose: str) -> str:
        """Return the one column that matches `name`. `purpose` appears in error messages."""
        matches = self.find_columns(name)
        if len(matches) > 1 and name not in matches:
            candidates = format_values(matches)
            raise UsageError(f"{self.path}: Each of {candidates} could be {purpose}. Specify one.")
        if not matches:
            raise FieldNotFoundError(
                f"{self.path} has no column {name!r} for {purpose}. "
                f"It has {format_values(self.columns)}.{self._suggest_header(name)}"
            )
        return name if name in matches else matches[0]

    def _suggest_header(self, name: str) -> str:
        return ""

    @cached_property
    def _columns_by_name(self) -> dict[str, list[str]]:
        columns_by_name = defaultdict(list)
        for column in self.columns:
            for name in {column, self.original_names.get(column, column)}:
                columns_by_name[normalize_name(name)].append(column)
        return columns_by_name
