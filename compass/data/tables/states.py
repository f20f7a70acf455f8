"""Builds the state of a table row."""

from collections.abc import Collection
from typing import Any

from compass.contract.request import Content
from compass.data.formats.text import Base64Text, format_cell, format_values, is_blank
from compass.data.tables.base import BaseTable, Row
from compass.data.tables.fields import Field, find_field
from compass.data.tables.options import InputOptions
from compass.errors import UsageError


class EmptyStateError(UsageError):
    pass


class StateBuilder:
    """A state is `options.state_columns`, or by default the row without the `excluded` fields."""

    def __init__(
        self, table: BaseTable, options: InputOptions, excluded: Collection[Field]
    ) -> None:
        fields = (find_field(table, name, "the state") for name in options.state_columns)
        self.fields = list(dict.fromkeys(fields))
        self.html_fields = [find_field(table, name, "HTML") for name in options.html_columns]
        self.excluded_fields = [] if self.fields else list(excluded)
        self._excluded_columns = {field.column for field in self.excluded_fields if not field.path}
        remaining = [column for column in table.columns if column not in self._excluded_columns]
        self.columns = [field.column for field in self.fields] or remaining
        """The columns that a state is built from."""
        if not self.columns:
            raise UsageError(
                f"Every column of {table.path} matches a question id, and so contains labels. "
                "Name the state's column with `state_columns=`."
            )

    def build_state(self, row: Row) -> Content:
        row = self._convert_html(row) if self.html_fields else row
        if len(self.fields) == 1:
            value = self.fields[0].get_value(row)
            _reject_binary(self.fields[0].name, value)
            if is_blank(value):
                raise EmptyStateError(f"The state's column, {self.fields[0].name!r}, is empty.")
            return value if isinstance(value, dict | list) else str(format_cell(value))
        if self.fields:
            state = {field.name: field.get_value(row) for field in self.fields}
        else:
            state = {c: value for c, value in row.cells.items() if c not in self._excluded_columns}
            for field in self.excluded_fields:
                state = field.replace_value(state, None)
        for name, value in state.items():
            _reject_binary(name, value)
        if all(map(is_blank, state.values())):
            raise EmptyStateError(f"The state's columns, {format_values(state)}, are all empty.")
        # A worksheet cell may be a subclass of `str`.
        return {key: str(cell) if isinstance(cell, str) else cell for key, cell in state.items()}

    def _convert_html(self, row: Row) -> Row:
        from compass.data.formats.html import extract_text

        for field in self.html_fields:
            _reject_binary(field.name, markup := field.get_value(row))
            row = Row(row.line_number, field.replace_value(row.cells, extract_text(markup)))
        return row


def _reject_binary(name: str, value: Any) -> None:
    if isinstance(value, Base64Text):
        raise UsageError(
            f"The column {name!r} contains bytes that are not UTF-8 text. "
            "Select the state's columns with `state_columns=`."
        )
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _reject_binary(name, item)
