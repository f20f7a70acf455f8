"""Fields of a row: a column, or a path into a JSON cell such as `ticket.body`."""

from typing import Any, NamedTuple

from compass.data.formats.jsonl import parse_json_cell
from compass.data.formats.text import normalize_name
from compass.data.tables.base import BaseTable, FieldNotFoundError, Row


class Field(NamedTuple):
    column: str
    path: tuple[str, ...] = ()
    """Object keys and 0-based array indices inside the column's JSON."""

    @property
    def name(self) -> str:
        return ".".join((self.column, *self.path))

    def get_value(self, row: Row) -> Any:
        """Return None if `row` lacks the field."""
        value, path = row.cells.get(self.column), self.path
        while path:
            key, path = _find_step(value := parse_json_cell(value), path)
            value = None if key is None else value[key]
        return value

    def contains_field(self, other: Field) -> bool:
        return other.column == self.column and other.path[: len(self.path)] == self.path

    def replace_value(self, cells: dict[str, Any], new_value: Any) -> dict[str, Any]:
        """Return a copy of `cells` with `new_value` in this field, if the field exists."""
        if self.column not in cells:
            return cells
        return cells | {self.column: _replace_at(cells[self.column], self.path, new_value)}


def find_field(table: BaseTable, name: str, purpose: str) -> Field:
    """A column whose name contains dots takes precedence over a path."""
    segments = name.split(".")
    for length in range(len(segments), 0, -1):
        if table.find_columns(column := ".".join(segments[:length])):
            field = Field(table.get_column(column, purpose), tuple(segments[length:]))
            if field.path and all(field.get_value(row) is None for row in table.iter_rows()):
                raise FieldNotFoundError(f"No row of {table.path} has {name!r}, for {purpose}.")
            return field
    return Field(table.get_column(name, purpose))


def _find_step(value: Any, path: tuple[str, ...]) -> tuple[str | int | None, tuple[str, ...]]:
    """Return the key in `value` that `path` starts with, and the remaining path.

    A key may contain dots. An array of `{"key", "value"}` objects, as in OTLP, acts as an object.
    """
    if isinstance(value, list) and path[0].isdecimal():
        return int(path[0]) if int(path[0]) < len(value) else None, path[1:]
    for length in range(len(path), 0, -1):
        name, rest = ".".join(path[:length]), path[length:]
        if isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, dict) and item.get("key") == name:
                    return index, ("value", *rest)
        elif isinstance(value, dict):
            matches = (key for key in value if normalize_name(key) == normalize_name(name))
            if (key := name if name in value else next(matches, None)) is not None:
                return key, rest
    return None, ()


def _replace_at(value: Any, path: tuple[str, ...], new_value: Any) -> Any:
    if not path:
        return new_value
    key, rest = _find_step(container := parse_json_cell(value), path)
    if key is None:
        return value
    copy = container.copy()
    copy[key] = _replace_at(container[key], rest, new_value)
    return copy
