"""A table in any supported format. Each iteration streams the rows from the file."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from compass.data.formats import data_rows, delimited, directory, jsonl, records
from compass.data.formats.detection import DOCUMENT_SUFFIX, detect_format
from compass.data.formats.formulas import unescape_formula
from compass.data.formats.header import SAMPLE_SIZE, Grid, GridRow, contains_name, get_width
from compass.data.formats.text import (
    format_location,
    format_values,
    prefix_errors,
)
from compass.data.tables.base import BaseTable, EmptyTableError, Row
from compass.data.tables.options import DEFAULT_OPTIONS, InputOptions
from compass.data.tables.output_schema import ERROR_COLUMN, is_output
from compass.errors import UsageError

logger = logging.getLogger(__name__)

_QUOTING_HINT = (
    " Quote text that contains the delimiter. For backslash escapes, pass `quoting='backslash'`."
)


@dataclass(frozen=True)
class InMemoryTable:
    """Rows of JSON values, such as those of a DataFrame."""

    name: str
    rows: Sequence[Mapping[str, Any]]
    index: Sequence[str] = ()
    """The name of each row in error messages. The default is its 0-based position."""


class Table(BaseTable):
    """The constructor scans the whole file, so that an error surfaces before any inference.

    `expected_names` are column names that distinguish the header from a title. A file with an
    unknown suffix, such as `calls.log`, is read as JSON Lines. A directory is the concatenation of
    its parts.
    """

    def __init__(
        self,
        source: Path | InMemoryTable,
        expected_names: Collection[str] = (),
        options: InputOptions = DEFAULT_OPTIONS,
    ) -> None:
        self._source, self.is_in_memory = source, isinstance(source, InMemoryTable)
        self.path: Path = source if isinstance(source, Path) else Path(source.name)
        self.is_directory = isinstance(source, Path) and source.is_dir()
        self.files = directory.list_parts(self.path) if self.is_directory else [self.path]
        self.suffix = "" if self.is_in_memory else detect_format(self.path, self.files)
        self.is_json_lines = self.suffix in (*jsonl.SUFFIXES, DOCUMENT_SUFFIX)
        self.row_count = 0
        self.columns = []
        self.original_names = {}
        self._column_indices: dict[str, int] = {}
        self._is_escaped = False
        self._parts: list[Table] = []
        if self.is_directory and self.suffix != ".parquet":
            for file in self.files:
                with suppress(EmptyTableError):
                    self._parts.append(Table(file, expected_names, options))
        self._options = self._resolve_options(options)
        self._grid = self._open_grid([*expected_names, ERROR_COLUMN], self._options)
        if self._grid is None:
            self._scan_objects()
        elif self._grid.header:
            self._scan_grid(self._grid, self._grid.header)
        elif any(get_width(row.cells) for row in self._grid.iter_rows()):
            raise UsageError(f"{self.path} has no header in its first {SAMPLE_SIZE} rows.")
        if not self.row_count:
            detail = " under its header" if self.columns else ""
            if self.is_json_lines and self._options.records:
                detail = f" at `records={self._options.records!r}`"
            raise EmptyTableError(f"{self.path} has no rows{detail}.")

    def iter_rows(self) -> Iterator[Row]:
        for line_number, cells in self._read_records():
            yield Row(line_number, _unescape_cells(cells) if self._is_escaped else cells)

    def format_location(self, row: Row) -> str:
        if self.is_json_lines and (self._options.records or self.suffix == DOCUMENT_SUFFIX):
            return f"{self.path}, row {row.line_number}"
        if isinstance(source := self._source, Path):
            return format_location(source, row.line_number)
        row_name = source.index[row.line_number] if source.index else row.line_number
        return f"{source.name}, row {row_name}"

    def _suggest_header(self, name: str) -> str:
        for row in self._grid.sample if self._grid else ():
            if contains_name(row, [name]):
                location = format_location(self.path, row.line_number)
                return f" If {location} is the header, pass `header_line={row.line_number}`."
        return ""

    def _resolve_options(self, options: InputOptions) -> InputOptions:
        """An output has one layout, whatever the options that its input was read with."""
        if self.is_directory:
            return options
        if options.records and self.suffix in jsonl.SUFFIXES:
            _, first_object = next(jsonl.read_objects(self.path), (0, {}))
            return DEFAULT_OPTIONS if is_output(first_object) else options
        if options.layout or self.suffix == ".tsv":
            fixed = InputOptions(
                encoding=options.encoding, quoting="double", header_line=1, footer_rows=0
            )
            with suppress(UsageError):
                grid = self._open_grid([ERROR_COLUMN], fixed)
                if grid and grid.header and is_output(grid.header.cells):
                    return fixed
        return options

    def _open_grid(self, names: Collection[str], options: InputOptions) -> Grid | None:
        if self.is_directory:
            return None
        if self.suffix in delimited.SUFFIXES:
            return delimited.open_grid(
                self.path, options.encoding, names, options.header_line, options.quoting
            )
        if self.suffix == ".xlsx":
            from compass.data.formats import xlsx

            return xlsx.open_grid(self.path, names, options.header_line)
        return None

    def _iter_data_rows(self, grid: Grid, header: GridRow) -> Iterator[GridRow]:
        counts = self._options.extra_header_rows or 0, self._options.footer_rows or 0
        return data_rows.iter_data_rows(grid.iter_rows(), header, *counts)

    def _read_records(self, warn: bool = False) -> Iterator[tuple[int, dict[str, Any]]]:
        if self._grid and self._grid.header:
            indices = self._column_indices.items()
            for line_number, cells in self._iter_data_rows(self._grid, self._grid.header):
                if get_width(cells):
                    yield line_number, {c: cells[i] if i < len(cells) else "" for c, i in indices}
        elif isinstance(self._source, InMemoryTable):
            yield from enumerate(map(dict, self._source.rows))
        elif self.suffix == ".parquet":
            from compass.data.formats import parquet

            yield from parquet.read_objects(self.path)
        elif self.is_directory:
            yield from enumerate(self._read_parts(), 1)
        elif self.suffix == DOCUMENT_SUFFIX or self._options.records:
            yield from enumerate(self._read_json_records(warn), 1)
        else:
            yield from jsonl.read_objects(self.path, warn=warn)

    def _read_parts(self) -> Iterator[dict[str, Any]]:
        for part in self._parts:
            values = directory.parse_partitions(self.path, part.path)
            for _, cells in part.iter_rows():
                yield directory.add_partitions(cells, values)

    def _read_json_records(self, warn: bool) -> Iterator[dict[str, Any]]:
        lines = (value for _, value in jsonl.read_objects(self.path, warn=warn))
        for value in jsonl.read_document(self.path) if self.suffix == DOCUMENT_SUFFIX else lines:
            with prefix_errors(self.path):
                yield from records.iter_records(value, self._options.records or records.ROOT_PATH)

    def _scan_objects(self) -> None:
        columns: dict[str, None] = {}
        for _, cells in self._read_records(warn=True):
            self.row_count += 1
            columns |= dict.fromkeys(cells)
        self.columns = list(columns)
        self._is_escaped = self.is_in_memory and is_output(columns)  # it may come from a CSV file

    def _scan_grid(self, grid: Grid, header: GridRow) -> None:
        self._is_escaped = is_output(header.cells)
        names = list(map(unescape_formula if self._is_escaped else str, header.cells))
        names = [" ".join(name.split()) for name in names]
        used_indices = {index for index, name in enumerate(names) if name}
        # Padding in a CSV header declares a column. Padding in a worksheet does not.
        column_count = get_width(names) if self.suffix == ".xlsx" else len(names)
        if self._options.extra_header_rows is None:
            row_count = data_rows.count_extra_header_rows(self.path, grid, header)
            self._options = replace(self._options, extra_header_rows=row_count)
        rows = self._iter_data_rows(grid, header)
        if self._options.footer_rows is None:
            rows = data_rows.reject_ambiguous_footer(self.path, rows)
        for line_number, cells in rows:
            width = get_width(cells)
            if width > column_count:
                hint = "" if self.suffix == ".xlsx" else _QUOTING_HINT
                location, value = format_location(self.path, line_number), cells[width - 1]
                raise UsageError(
                    f"{location}: {format_values([value])} is "
                    f"past the header's last column ({format_values(names[:column_count])}). "
                    f"Name every column, or if that is a title, pass `header_line=`.{hint}"
                )
            self.row_count += width > 0
            used_indices.update(index for index in range(width) if cells[index].strip())
        self._assign_column_names({i: names[i] or f"column {i + 1}" for i in sorted(used_indices)})
        note = f"{format_location(self.path, header.line_number)} is taken as the header"
        if unnamed := [column for column, i in self._column_indices.items() if not names[i]]:
            logger.warning("%s, and gives no name to %s.", note, format_values(unnamed))
        if any(get_width(cells) for n, cells in grid.sample if n < header.line_number):
            logger.warning("%s, and the rows above it as a title.", note)

    def _assign_column_names(self, names_by_index: dict[int, str]) -> None:
        name_counts = Counter(names_by_index.values())
        counters: dict[str, Iterator[int]] = defaultdict(lambda: count(1))
        for index, name in names_by_index.items():
            column = name
            while name_counts[name] > 1 and column in name_counts:
                column = f"{name} ({next(counters[name])})"
            if column != name:
                self.original_names[column] = name
            self._column_indices[column] = index
        self.columns = list(self._column_indices)


def _unescape_cells(cells: dict[str, Any]) -> dict[str, Any]:
    return {c: unescape_formula(v) if isinstance(v, str) else v for c, v in cells.items()}
