"""Reads Parquet rows as JSON values, and writes Parquet one row group at a time."""

import json
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched, chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from compass.data.formats.arrow import convert_batch, get_class_label_features
from compass.data.formats.directory import list_parts, parse_partitions
from compass.data.formats.text import format_cell
from compass.errors import UsageError

type BatchSource = Callable[[], Iterator[pa.RecordBatch]]
"""Each call reads the same rows, from the first."""

SUMMARY_KEY = "compass.summary"
"""In the footer of each part of a dataset that `compass run` writes."""
_BATCH_SIZE = 1024
_ARROW_TYPES = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}
_STORAGE_ERROR_PREFIXES = ("AWS Error", "google::cloud")
_MAX_INT64 = 2**63 - 1
_MAX_EXACT_FLOAT = 2**53
# Spark and Avro readers prefer these to the file's own schema, and would miss the added columns.
_SCHEMA_KEYS = (
    b"org.apache.spark.sql.parquet.row.metadata",
    b"parquet.avro.schema",
    b"avro.schema",
    SUMMARY_KEY.encode(),
)


def read_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its 1-based number."""
    return enumerate(convert_batches(read_batches(path), path), 1)


def convert_batches(batches: Iterable[pa.RecordBatch], name: object) -> Iterator[dict[str, Any]]:
    try:
        for batch in batches:
            yield from convert_batch(batch)
    except ValueError as error:
        raise UsageError(f"{name} contains a value that cannot be converted: {error}") from None


def build_tables(
    column_types: Mapping[str, type],
    rows: Iterable[tuple[int, dict[str, Any]]],
    source: BatchSource | None,
    dropped_columns: Collection[str],
) -> Iterator[pa.Table]:
    """Yield `source` unconverted and without `dropped_columns`, extended by `column_types`.

    Each item of `rows` is a row's 1-based number in `source`, and its cells. With no rows, one
    empty table is yielded.
    """
    source_schema = next(source()).schema if source else pa.schema([])
    copied = [f for f in source_schema if not (f.name in dropped_columns or f.name in column_types)]
    copied_columns = [field.name for field in copied]
    fields = [pa.field(column, _ARROW_TYPES[kind]) for column, kind in column_types.items()]
    schema = pa.schema(copied + fields, _copy_metadata(source_schema, column_types))
    cursor, group = _RowCursor(source) if source else None, None
    for group in batched(rows, _BATCH_SIZE, strict=False):
        row_numbers, cells = zip(*group, strict=True)
        arrays = cursor.take_rows(row_numbers).select(copied_columns).columns if cursor else []
        arrays += [_build_array([row[field.name] for row in cells], field) for field in fields]
        yield pa.table(arrays, schema=schema)
    if group is None:
        yield schema.empty_table()


def write_tables(path: Path, tables: Iterator[pa.Table]) -> None:
    first_table = next(tables)
    with pq.ParquetWriter(path, first_table.schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table)


def infer_types(columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> dict[str, type]:
    """Return for each column the type that represents all its JSON values exactly, or `str`."""
    value_types: dict[str, set[type]] = {column: set() for column in columns}
    max_integers = dict.fromkeys(columns, 0)
    for row in rows:
        for column in columns:
            if (value := row.get(column)) is not None:
                value_types[column].add(type(value))
            if isinstance(value, int):
                max_integers[column] = max(max_integers[column], abs(value))

    def choose_type(types: set[type], max_integer: int) -> type:
        if types in ({bool}, {int}) and max_integer <= _MAX_INT64:
            return types.pop()
        is_float = types in ({float}, {int, float}) and max_integer <= _MAX_EXACT_FLOAT
        return float if is_float else str

    return {column: choose_type(value_types[column], max_integers[column]) for column in columns}


class _RowCursor:
    """Random access to a file's rows with their Arrow types. Ascending access reads it once."""

    def __init__(self, source: BatchSource) -> None:
        self._source, self._batches = source, source()
        self._batch: pa.RecordBatch | None = None
        self._start = 1
        """The 1-based number of the first row in `_batch`."""

    def take_rows(self, row_numbers: Sequence[int]) -> pa.Table:
        sorted_numbers = sorted(row_numbers)
        if sorted_numbers[0] < self._start:
            self._batches, self._batch, self._start = self._source(), None, 1
        chunks, taken_count = [], 0
        while taken_count < len(sorted_numbers):
            end = self._start + (self._batch.num_rows if self._batch else 0)
            end_index = bisect_left(sorted_numbers, end)
            if self._batch and end_index > taken_count:
                offsets = [number - self._start for number in sorted_numbers[taken_count:end_index]]
                chunks.append(self._batch.take(offsets))
                taken_count = end_index
            else:
                self._start, self._batch = end, next(self._batches)
        table = pa.Table.from_batches(chunks)
        if list(row_numbers) == sorted_numbers:
            return table
        return table.take([bisect_left(sorted_numbers, number) for number in row_numbers])


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """All batches of a directory have one schema, with every column of every part."""
    if not path.is_dir():
        yield from read_file_batches(path, path)
        return
    partitions = {part: parse_partitions(path, part) for part in list_parts(path)}
    schemas = {}
    for part in partitions:
        with open_file(part, part) as file:
            schemas[str(part)] = file.schema_arrow
    schema = unify_schemas(path, schemas, partitions.values())
    for part, values in partitions.items():
        yield from (conform_batch(batch, schema, values) for batch in read_batches(part))


def read_file_batches(source: Path | pa.NativeFile, name: object) -> Iterator[pa.RecordBatch]:
    with open_file(source, name) as file:
        yield from file.iter_batches(_BATCH_SIZE, use_threads=False)


def conform_batch(
    batch: pa.RecordBatch, schema: pa.Schema, partitions: Mapping[str, str | None]
) -> pa.RecordBatch:
    """Cast to `schema`. A column that `batch` lacks is filled from `partitions`, or with null."""
    columns = [
        batch[field.name].cast(field.type)
        if field.name in batch.schema.names
        else pa.repeat(partitions.get(field.name), len(batch)).cast(field.type)
        for field in schema
    ]
    return pa.record_batch(columns, schema=schema)


def unify_schemas(
    directory: object, schemas: Mapping[str, pa.Schema], partitions: Iterable[Collection[str]]
) -> pa.Schema:
    """`schemas` are by part name. `partitions` has the partition columns of each part."""
    first_features = get_class_label_features(next(iter(schemas.values())))
    for part, part_schema in schemas.items():
        if get_class_label_features(part_schema) != first_features:
            raise UsageError(f"{part} has other ClassLabel names than the first part.")
    try:
        schema = pa.unify_schemas(list(schemas.values()), promote_options="permissive")
    except pa.ArrowException as error:
        raise UsageError(f"The parts of {directory} have conflicting types: {error}") from None
    names = dict.fromkeys(n for keys in partitions for n in keys if n not in schema.names)
    fields = [field.with_nullable(True) for field in schema] + [(n, pa.string()) for n in names]
    return pa.schema(fields, _copy_metadata(schema, names))


@contextmanager
def open_file(source: Path | pa.NativeFile, name: object) -> Iterator[pq.ParquetFile]:
    """`name` identifies `source` in error messages."""
    try:
        # In nanoseconds, Spark's INT96 timestamps would overflow after the year 2262.
        with pq.ParquetFile(
            source, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit="us"
        ) as file:
            if len(set(names := file.schema_arrow.names)) < len(names):
                raise UsageError(f"{name} has duplicate column names. Rename them.")
            yield file
    except (pa.ArrowException, OSError) as error:
        if str(error).startswith(_STORAGE_ERROR_PREFIXES):
            raise
        raise UsageError(f"{name} is not a valid Parquet file: {error}") from None


def _copy_metadata(schema: pa.Schema, new_columns: Collection[str]) -> dict[bytes, bytes]:
    """Return the metadata of `schema`, without the pandas dtypes of columns that are replaced."""
    metadata = {k: v for k, v in (schema.metadata or {}).items() if k not in _SCHEMA_KEYS}
    if pandas := schema.pandas_metadata:
        columns = [column for column in pandas["columns"] if column["name"] not in new_columns]
        metadata[b"pandas"] = json.dumps(pandas | {"columns": columns}).encode()
    return metadata


def _build_array(values: list[Any], field: pa.Field) -> pa.Array:
    if field.type == pa.string():
        values = [None if value is None else format_cell(value) for value in values]
    return pa.array(values, field.type)
