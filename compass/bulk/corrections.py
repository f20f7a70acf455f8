"""Carries the corrections in an output that is being replaced over to its replacement."""

import logging
import shutil
from collections import defaultdict, deque
from dataclasses import replace
from itertools import count
from pathlib import Path

from compass.bulk.results import RowResult
from compass.data.formats.atomic import PRIVATE_MODE
from compass.data.formats.text import format_cell, is_blank
from compass.data.labels.output_labels import OutputLabels
from compass.data.labels.parser import LabelParser, is_same_label
from compass.data.tables.base import EmptyTableError, Row
from compass.data.tables.options import InputOptions
from compass.data.tables.output_schema import PICKED_COLUMN, Suffix
from compass.data.tables.previous_output import PreviousOutput
from compass.data.tables.requests import RequestSource
from compass.data.tables.table import Table
from compass.errors import UsageError

logger = logging.getLogger(__name__)


class ExistingCorrections:
    """The corrected rows of the file at `path`, matched to input rows by id and state."""

    def __init__(self, path: Path, requests: RequestSource) -> None:
        self._path, self._requests = path, requests
        self._rows: dict[tuple[str, ...], deque[Row]] = defaultdict(deque)
        self._needs_backup = self.has_picked_rows = False
        input_columns = [c for c in requests.table.columns if c not in requests.previous.columns]
        self._state_columns = requests.states.columns if requests.states else input_columns
        if not path.exists():
            return
        try:
            options = InputOptions(encoding=requests.options.encoding)
            table = Table(path, self._state_columns, options)
            self._labels = OutputLabels(requests, PreviousOutput(table, requests.questions or ()))
            for row in filter(self._labels.get_corrections, table.iter_rows()):
                self._rows[self._get_key(row)].append(row)
                self.has_picked_rows |= self._labels.is_picked(row)
        except UsageError as error:
            self._needs_backup = not isinstance(error, EmptyTableError)

    def apply_corrections(self, result: RowResult) -> RowResult | None:
        """Return `result` with its existing corrections, or None if it has none."""
        if not (self._rows and (matches := self._rows.get(self._get_key(result.row)))):
            return None
        old_row, cells, questions = matches.popleft(), dict(result.cells), result.schema.questions
        for question_id, correction in self._labels.get_corrections(old_row).items():
            current = cells.get(column := Suffix.CORRECTION.get_column(question_id))
            if question_id not in questions:
                self._needs_backup = True
            elif is_blank(current):
                cells[column] = correction
            else:
                parser = LabelParser(question_id, questions[question_id])
                self._needs_backup |= not is_same_label(current, correction, parser)
        if self._labels.is_picked(old_row):
            cells[PICKED_COLUMN] = True
        return replace(result, cells=cells)

    def back_up_if_incomplete(self) -> None:
        """Copy the file if it is unreadable, or has a correction that was not carried over."""
        if self._needs_backup or any(self._rows.values()):
            candidates = (self._path.with_suffix(f".{n}{self._path.suffix}") for n in count(1))
            backup = next(path for path in candidates if not path.exists())
            backup.touch(PRIVATE_MODE, exist_ok=False)
            shutil.copyfile(self._path, backup)
            message = "Saved the previous %s as %s: it may have corrections that the new one lacks."
            logger.warning(message, self._path, backup)

    def _get_key(self, row: Row) -> tuple[str, ...]:
        texts = (format_cell(row.cells.get(column)) for column in self._state_columns)
        return self._requests.get_row_id(row), *(" ".join(text.split()) for text in texts)
