"""A multi-label column, which labels each noul by whether its id is among a row's tags."""

import logging
import re
from collections.abc import Collection
from typing import Any

from compass.data.formats.jsonl import parse_json_cell
from compass.data.formats.text import (
    format_cell,
    format_count,
    format_values,
    is_blank,
    normalize_name,
)
from compass.data.tables.base import Row
from compass.data.tables.fields import Field
from compass.errors import UsageError

logger = logging.getLogger(__name__)

_SEPARATOR = re.compile(r"[;,|\r\n]")
_LIST_SYNTAX = "[]{}'\" "  # of a list that Python or PostgreSQL wrote as text


class TagReader:
    """Reads the labels of `question_ids` from `field`."""

    def __init__(
        self, field: Field, question_ids: Collection[str], missing_values: Collection[str]
    ) -> None:
        self._field, self.question_ids, self._missing_values = field, question_ids, missing_values
        self._matched_ids: set[str] = set()
        self._empty_count = 0

    def read_labels(self, row: Row) -> dict[str, bool]:
        """An empty cell gives no labels, whereas an empty list gives false for each question."""
        value = parse_json_cell(self._field.get_value(row))
        if is_blank(value) or normalize_name(format_cell(value)) in self._missing_values:
            self._empty_count += 1
            return {}
        tags = set(map(normalize_name, self._split_tags(value)))
        matched_ids = {q for q in self.question_ids if normalize_name(q) in tags}
        self._matched_ids |= matched_ids
        return {question_id: question_id in matched_ids for question_id in self.question_ids}

    def validate_tags(self, location: object) -> None:
        """After all rows are read, report ids that are no row's tag: all their labels are false."""
        subject = f"{location}: The tag column {self._field.name!r}"
        if unmatched := format_values(q for q in self.question_ids if q not in self._matched_ids):
            if not self._matched_ids:
                raise UsageError(
                    f"{subject} has none of {unmatched}. Use each tag as the id of its noul, and "
                    "separate tags with semicolons, commas or bars."
                )
            logger.warning("%s never has %s, so every such label is no.", subject, unmatched)
        if self._empty_count:
            rows = format_count(self._empty_count, "row")
            logger.warning("%s has no label in %s. For no tags, write [].", subject, rows)

    def _split_tags(self, value: Any) -> list[str]:
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, dict | list) for item in items):
            raise UsageError(f"The tags in {self._field.name!r} should be text or a list of texts.")
        if isinstance(value, list):
            return list(map(format_cell, value))
        return [tag.strip(_LIST_SYNTAX) for tag in _SEPARATOR.split(format_cell(value))]
