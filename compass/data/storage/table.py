"""A table of many files, built from their scans. It is picklable, so any machine can read it."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, chain, islice
from typing import Any

import pyarrow as pa

from compass.data.formats import parquet
from compass.data.formats.detection import get_common_format
from compass.data.storage.file_set import FileSet
from compass.data.storage.location import Entry
from compass.data.storage.scan import FileScan, FileScanner, reduce_type_samples
from compass.data.tables.base import BaseTable, EmptyTableError, Row
from compass.data.tables.options import InputOptions
from compass.errors import UsageError

logger = logging.getLogger(__name__)

type FileMapper = Callable[[Callable[[Entry], FileScan], Sequence[Entry]], Iterable[FileScan]]
"""Like `map`, but it may run in parallel."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a table."""

    first_row_number: int
    content: pa.Table | list[dict[str, Any]]

    def list_rows(self, table_name: object) -> list[Row]:
        cells: Iterable[dict[str, Any]] = self.content
        if isinstance(self.content, pa.Table):
            cells = parquet.convert_batches(self.content.to_batches(), table_name)
        return [Row(*pair) for pair in enumerate(cells, self.first_row_number)]


class FileSetTable(BaseTable):
    """Has the columns and rows of the `Table` of a directory with the same files."""

    def __init__(
        self,
        file_set: FileSet,
        expected_names: Collection[str],
        options: InputOptions,
        map_files: FileMapper = map,
    ) -> None:
        self.path, self.files, self._file_set = file_set.name, file_set.files, file_set
        is_parquet_directory = file_set.root.path.suffix.lower() == ".parquet"
        is_parquet_directory &= not file_set.is_single_file
        self._scanner = FileScanner(
            expected_names, options, is_parquet_directory, file_set.root, self.files[0]
        )
        scans = list(map_files(self._scanner.scan_file, self.files))
        for warning in chain.from_iterable(scan.warnings for scan in scans):
            logger.warning("%s", warning)
        self.row_counts = [scan.row_count for scan in scans]
        self.byte_counts = [scan.byte_count for scan in scans]
        self._row_offsets = list(accumulate(self.row_counts, initial=0))
        self.row_count = self._row_offsets[-1]
        if not self.row_count:
            raise EmptyTableError(f"{self.path} has no rows.")
        self.suffix = get_common_format(self.path, {scan.suffix for scan in scans} - {""})
        self.is_json_lines = any(scan.is_json_lines for scan in scans)
        self.original_names = scans[0].original_names if file_set.is_single_file else {}
        self._preview = scans[0].preview
        self._type_samples = reduce_type_samples(chain(*(s.type_samples for s in scans)))
        self._schema: pa.Schema | None = None
        if self.suffix == ".parquet":
            schemas = {
                str(self.files[i].location): s.schema for i, s in enumerate(scans) if s.schema
            }
            partitions = map(file_set.get_partitions, self.files)
            self._schema = parquet.unify_schemas(self.path, schemas, partitions)
            self.columns = self._schema.names
        else:
            self.columns = list(dict.fromkeys(chain.from_iterable(self._type_samples)))

    def iter_rows(self) -> Iterator[Row]:
        yield from (Row(*pair) for pair in enumerate(self._preview, 1))
        chunks = (chunk for i in range(len(self.files)) for chunk in self.read_chunks(i, 1024))
        rows = (row for chunk in chunks for row in chunk.list_rows(self.path))
        yield from islice(rows, len(self._preview), None)

    def iter_type_samples(self) -> Iterable[dict[str, Any]]:
        return self._type_samples

    def format_location(self, row: Row) -> str:
        index = bisect_left(self._row_offsets, row.line_number) - 1
        return f"{self.files[index].location}, row {row.line_number - self._row_offsets[index]}"

    def read_chunks(self, file_index: int, chunk_rows: int) -> Iterator[Chunk]:
        """Yield a file in chunks of `chunk_rows` rows. The last may be shorter."""
        if not self.row_counts[file_index]:
            return
        file, (offset, end) = self.files[file_index], self._row_offsets[file_index : file_index + 2]
        read_contents = self._read_cells if self._schema is None else self._read_arrow
        _check_unchanged(file)
        for content in read_contents(file, chunk_rows):
            if len(content) != min(chunk_rows, end - offset):
                raise _build_changed_error(file)
            yield Chunk(offset + 1, content)
            offset += len(content)
        _check_unchanged(file)

    def _read_cells(self, file: Entry, chunk_rows: int) -> Iterator[list[dict[str, Any]]]:
        with self._scanner.open_table(file, warnings=[]) as table:
            cells = self._scanner.iter_cells(file, table.iter_rows())
            yield from map(list, batched(cells, chunk_rows, strict=False))

    def _read_arrow(self, file: Entry, chunk_rows: int) -> Iterator[pa.Table]:
        partitions = self._file_set.get_partitions(file)
        batches: list[pa.RecordBatch] = []
        row_count = 0
        with file.location.open_file() as source:
            for batch in parquet.read_file_batches(source, file.location):
                batches.append(parquet.conform_batch(batch, self._schema, partitions))
                row_count += len(batch)
                while row_count >= chunk_rows:
                    buffered = pa.Table.from_batches(batches)
                    yield buffered.slice(0, chunk_rows)
                    batches = buffered.slice(chunk_rows).to_batches()
                    row_count -= chunk_rows
        if row_count:
            yield pa.Table.from_batches(batches)


def _check_unchanged(file: Entry) -> None:
    if file.location.get_entry() != file:
        raise _build_changed_error(file)


def _build_changed_error(file: Entry) -> UsageError:
    return UsageError(f"{file.location} changed during the run, or is missing on this node.")
