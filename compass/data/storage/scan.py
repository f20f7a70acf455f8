"""Validates one file of a file set, on any machine, and summarizes it."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from logging.handlers import BufferingHandler
from typing import Any

import pyarrow as pa

from compass.data.formats import parquet
from compass.data.formats.directory import add_partitions, parse_partitions
from compass.data.storage.location import Entry, Location
from compass.data.tables.base import EmptyTableError, Row
from compass.data.tables.options import InputOptions
from compass.data.tables.table import Table
from compass.errors import UsageError

_PREVIEW_ROWS = 32
_MAX_WARNINGS = 1000


@dataclass
class FileScan:
    suffix: str = ""
    """Empty for a text file with no rows."""
    row_count: int = 0
    byte_count: int = 0
    """Uncompressed, where the format records that."""
    schema: pa.Schema | None = None
    """Only Parquet has one. The fields below describe the other formats."""
    original_names: dict[str, str] = field(default_factory=dict)
    is_json_lines: bool = False
    type_samples: list[dict[str, Any]] = field(default_factory=list)
    """They have every column, in order."""
    preview: list[dict[str, Any]] = field(default_factory=list)
    """The first rows. Most checks of a table stop within them, and then need no download."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class FileScanner:
    expected_names: Collection[str]
    options: InputOptions
    is_parquet_directory: bool
    """Hive's parts have no suffix."""
    root: Location
    first_file: Entry

    def scan_file(self, file: Entry) -> FileScan:
        location = file.location
        if self.is_parquet_directory or location.path.suffix.lower() == ".parquet":
            with location.open_file() as source, parquet.open_file(source, location) as reader:
                footer = reader.metadata
                sizes = (footer.row_group(i).total_byte_size for i in range(footer.num_row_groups))
                return FileScan(".parquet", footer.num_rows, sum(sizes), reader.schema_arrow)
        scan = FileScan(byte_count=file.size)
        try:
            with self.open_table(file, scan.warnings) as table:
                scan.suffix, scan.is_json_lines = table.suffix, table.is_json_lines
                scan.row_count, scan.original_names = table.row_count, table.original_names
                # A text grid has the same columns, all strings, in every row.
                rows = islice(table.iter_rows(), None if table.is_json_lines else 1)
                scan.type_samples = reduce_type_samples(self.iter_cells(file, rows))
                if file == self.first_file:
                    rows = islice(table.iter_rows(), _PREVIEW_ROWS)
                    scan.preview = list(self.iter_cells(file, rows))
        except EmptyTableError:
            pass
        return scan

    def iter_cells(self, file: Entry, rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
        partitions = parse_partitions(self.root.path, file.location.path)
        return (add_partitions(row.cells, partitions) for row in rows)

    @contextmanager
    def open_table(self, file: Entry, warnings: list[str]) -> Iterator[Table]:
        """Warnings are appended to `warnings`. They and errors name `file`, not its download."""
        with file.location.open_local_copy() as path:
            try:
                with _capture_warnings() as records:
                    table = Table(path, self.expected_names, self.options)
                warnings += (r.getMessage().replace(str(path), str(file.location)) for r in records)
                yield table
            except UsageError as error:
                error.args = (str(error).replace(str(path), str(file.location)),)
                raise


def reduce_type_samples(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return one cell for each column and type: the largest integer, or else an empty value."""
    samples: dict[tuple[str, type], Any] = {}
    for cells in rows:
        for column, value in cells.items():
            if type(value) is int:
                samples[column, int] = max(samples.get((column, int), 0), abs(value))
            elif (column, type(value)) not in samples:  # a cell's subclass of `str` is not kept
                samples[column, type(value)] = "" if isinstance(value, str) else type(value)()
    return [{column: value} for (column, _), value in samples.items()]


@contextmanager
def _capture_warnings() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("compass.data"), BufferingHandler(_MAX_WARNINGS)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
