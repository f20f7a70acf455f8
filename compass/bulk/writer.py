"""Lays out the output's columns, and writes it in the format that its suffix names."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compass.bulk.results import ResultBuilder, RowResult
from compass.data.formats import delimited, jsonl
from compass.data.formats.text import format_values
from compass.data.tables.output_schema import (
    ANSWERS_COLUMN,
    ERROR_COLUMN,
    PICKED_COLUMN,
    Suffix,
    is_json_lines_column,
)
from compass.data.tables.requests import RequestSource
from compass.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa

    from compass.data.formats.parquet import BatchSource

SUFFIXES = (*jsonl.SUFFIXES, ".csv", ".tsv", ".xlsx", ".parquet")
_MAX_ADDED_COLUMNS = 16_384  # the limit of a spreadsheet


class OutputWriter:
    """The constructor checks that the format can hold the table, before any inference.

    If the input is an earlier output, new answers replace those to the same questions.
    """

    def __init__(self, suffix: str, requests: RequestSource, builder: ResultBuilder) -> None:
        self._suffix, self._requests = suffix.lower(), requests
        self._is_json_lines = self._suffix in jsonl.SUFFIXES
        self.has_picked_rows = builder.has_picked_rows
        table, previous = requests.table, requests.previous
        input_columns = set(table.columns)
        self._added: dict[str, type] = {}
        self._replaced = {*table.find_columns(ERROR_COLUMN), PICKED_COLUMN, ANSWERS_COLUMN}
        reserved = {ANSWERS_COLUMN, ERROR_COLUMN} if self._is_json_lines else {ERROR_COLUMN}
        for schema in builder.iter_schemas():
            columns = {suffix.get_column(q) for q in schema.questions for suffix in Suffix}
            self._replaced |= input_columns & columns
            if self._is_json_lines:
                present = input_columns & schema.column_types.keys()
                reserved |= {column for column in present if is_json_lines_column(column)}
            else:
                self._add_columns(schema.column_types)
        for question_id, column_types in previous.nested_types.items():
            if not self._is_json_lines and Suffix.ANSWER.get_column(question_id) not in self._added:
                self._add_columns(column_types)
        self._replaced &= previous.columns
        if conflicts := (input_columns - previous.columns) & (reserved | self._added.keys()):
            raise UsageError(
                f"{table.path} already has {format_values(sorted(conflicts))}, which the output "
                "adds. Rename or remove each."
            )
        self._added[ERROR_COLUMN] = self._added.pop(ERROR_COLUMN, str)  # moves it to the end
        self._kept = [column for column in table.columns if column not in self._replaced]
        if self._suffix == ".xlsx":
            from compass.data.formats import xlsx

            column_count = len(self._kept) + len(self._added) + 1
            xlsx.check_limits(Path(table.path), table.iter_rows(), column_count)

    def write_rows(self, path: Path, results: Iterable[RowResult], *, picked: bool = False) -> None:
        """`picked` marks every row as uncertainty-sampled."""
        marker = {PICKED_COLUMN: True} if picked else {}
        if self._is_json_lines:
            jsonl.write_objects(path, (self._build_object(result) | marker for result in results))
            return
        table, (kept, added) = self._requests.table, self._list_columns(picked)
        header = [*(table.original_names.get(column, column) for column in kept), *added]
        rows = (self._build_cells(result, kept, added, marker).values() for result in results)
        if self._suffix == ".parquet":
            from compass.data.formats import parquet

            source = partial(parquet.read_batches, Path(table.path))
            is_typed = table.suffix == ".parquet"
            tables = self.build_tables(results, source if is_typed else None, picked=picked)
            parquet.write_tables(path, tables)
        elif self._suffix == ".xlsx":
            from compass.data.formats import xlsx

            xlsx.write_rows(path, header, rows)
        else:
            # The byte-order mark overrides `options.encoding` when the output is read back.
            encoding = "utf-8-sig" if self._requests.options.encoding else "utf-8"
            delimiter = "\t" if self._suffix == ".tsv" else ","
            delimited.write_rows(path, chain([header], rows), delimiter, encoding)

    def build_tables(
        self,
        results: Iterable[RowResult],
        source: BatchSource | None,
        *,
        first_row_number: int = 1,
        picked: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield the output in Arrow form. `source` has the input's rows from `first_row_number`.

        With no `source`, the types of the input's columns are inferred from its cells.
        """
        from compass.data.formats import parquet

        kept, added = self._list_columns(picked)
        kept, marker = [] if source else kept, {PICKED_COLUMN: True} if picked else {}
        column_types = parquet.infer_types(kept, self._requests.table.iter_type_samples()) | added
        rows = (
            (r.row.line_number - first_row_number + 1, self._build_cells(r, kept, added, marker))
            for r in results
        )
        return parquet.build_tables(column_types, rows, source, self._replaced)

    def _list_columns(self, picked: bool) -> tuple[list[str], dict[str, type]]:
        """Return the input's columns that are kept, and the types of those that are added."""
        added = self._added | ({PICKED_COLUMN: bool} if picked or self.has_picked_rows else {})
        return [column for column in self._kept if column not in added], added

    def _build_cells(
        self, result: RowResult, kept: list[str], added: Iterable[str], marker: dict[str, bool]
    ) -> dict[str, Any]:
        new_cells = self._requests.previous.flatten_answers(result.row) | result.cells | marker
        return {c: result.row.cells.get(c) for c in kept} | {c: new_cells.get(c) for c in added}

    def _add_columns(self, column_types: dict[str, type]) -> None:
        self._added |= column_types
        if len(self._added) > _MAX_ADDED_COLUMNS:
            raise UsageError(f"The answers need over {_MAX_ADDED_COLUMNS} columns. Use JSON Lines.")

    def _build_object(self, result: RowResult) -> dict[str, Any]:
        """An earlier run's answers to other questions are kept, even if the row failed."""
        answers = self._requests.previous.get_nested_answers(result.row)
        if result.answers:
            answers = answers | result.record["answers"]
        else:
            answers = {q: value for q, value in answers.items() if q not in result.schema.questions}
        return (
            {c: cell for c, cell in result.row.cells.items() if c not in self._replaced}
            | {ANSWERS_COLUMN: answers or None}
            | {c: cell for c, cell in result.cells.items() if is_json_lines_column(c)}
            | {ERROR_COLUMN: result.record.get("error")}
        )
