"""Finds and reads the columns that an earlier `compass run` added to a table."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from compass.contract.response import Answer
from compass.data.formats.text import format_cell, is_blank
from compass.data.tables import output_schema as schema
from compass.data.tables.base import BaseTable, Row
from compass.data.tables.output_schema import ANSWERS_COLUMN, Suffix

_ANSWER_ADAPTER: TypeAdapter[Answer] = TypeAdapter(Answer)


class PreviousOutput:
    """`columns` is empty if `table` is not an output. `question_ids` are those now being asked."""

    def __init__(self, table: BaseTable, question_ids: Collection[str]) -> None:
        self.table = table
        self.columns: set[str] = set()
        self.columns_by_suffix: dict[Suffix, dict[str, str]] = {suffix: {} for suffix in Suffix}
        """For each suffix, the column of each question id."""
        self.nested_types: dict[str, dict[str, type]] = {}
        """For each question in the `answers` column, the types of its flattened columns."""
        if not schema.is_output(table.columns):
            return
        # A DataFrame may come from JSON Lines, or from a table with an unrelated `answers` column.
        parsed_names = {column: schema.parse_column_name(column) for column in table.columns}
        is_flat = any(suffix is Suffix.PROBABILITY for _, suffix in parsed_names.values())
        is_nested = table.is_json_lines or (table.is_in_memory and not is_flat)
        filled_columns = self._scan_nested_answers() if is_nested else set()
        for column, (question_id, suffix) in parsed_names.items():
            # A field such as `price_correction` may belong to the original input.
            is_known = question_id in self.nested_types or question_id in question_ids
            is_input = column in filled_columns and not is_known
            is_json_field = is_nested and suffix in schema.JSON_LINES_SUFFIXES and not is_input
            if suffix and (is_json_field or schema.has_answer_columns(table.columns, question_id)):
                self.columns_by_suffix[suffix][question_id] = column
                self.columns.add(column)
        self.columns.update(*map(table.find_columns, (schema.ERROR_COLUMN, schema.PICKED_COLUMN)))

    def has_question(self, question_id: str) -> bool:
        columns = (self.find_column(question_id, s) for s in (Suffix.ANSWER, Suffix.CORRECTION))
        return question_id in self.nested_types or any(columns)

    def is_model_column(self, column: str) -> bool:
        corrections = self.columns_by_suffix[Suffix.CORRECTION].values()
        return column in self.columns and column not in corrections

    def find_column(self, question_id: str, suffix: Suffix) -> str | None:
        columns = self.columns_by_suffix[suffix]
        # Whitespace in a header is collapsed when it is read.
        return columns.get(question_id) or columns.get(" ".join(question_id.split()))

    def get_cell(self, row: Row, question_id: str, suffix: Suffix) -> Any:
        column = self.find_column(question_id, suffix)
        return None if column is None else row.cells.get(column)

    def get_nested_answers(self, row: Row) -> dict[str, Any]:
        answers = row.cells.get(ANSWERS_COLUMN) if ANSWERS_COLUMN in self.columns else None
        return answers if isinstance(answers, dict) else {}

    def parse_nested_answer(self, row: Row, question_id: str) -> Answer | None:
        """Raise `ValueError` if the answer is present but invalid."""
        value = self.get_nested_answers(row).get(question_id)
        return _ANSWER_ADAPTER.validate_python(value) if value else None

    def get_answer_label(self, row: Row, question_id: str) -> str | None:
        with suppress(ValueError, KeyError):
            if answer := self.parse_nested_answer(row, question_id):
                return schema.format_label(answer)
        return format_cell(self.get_cell(row, question_id, Suffix.ANSWER)) or None

    def flatten_answers(self, row: Row) -> dict[str, Any]:
        """Convert the `answers` cell to the columns of a flat table."""
        cells: dict[str, Any] = {}
        for question_id in self.get_nested_answers(row):
            # An edited choice keeps its label, although it has no probability.
            with suppress(ValueError, KeyError):
                if answer := self.parse_nested_answer(row, question_id):
                    cells[Suffix.ANSWER.get_column(question_id)] = schema.format_label(answer)
                    cells |= schema.build_answer_cells(question_id, answer)
        return cells

    def _scan_nested_answers(self) -> set[str]:
        """Fill `nested_types`, and return the columns that are non-blank in any row."""
        filled_columns: set[str] = set()
        self.columns |= {ANSWERS_COLUMN}.intersection(self.table.columns)
        for row in self.table.iter_rows() if self.columns else ():
            for question_id, answer in self.get_nested_answers(row).items():
                question_type = answer.get("type") if isinstance(answer, dict) else None
                column_types = schema.get_answer_types(question_id, str(question_type))
                self.nested_types.setdefault(question_id, {}).update(column_types)
            filled_columns.update(c for c, cell in row.cells.items() if not is_blank(cell))
        return filled_columns
