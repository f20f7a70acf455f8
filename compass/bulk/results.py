"""The result of one row: its answers or error, and the cells that it gains in the output."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from cachetools import LRUCache
from pydantic import TypeAdapter

from compass.bulk.checkpoint import Record
from compass.contract.response import Answer
from compass.contract.tuned import TunedQuestion, check_wording
from compass.data.labels.output_labels import OutputLabels
from compass.data.tables.base import Row
from compass.data.tables.output_schema import PICKED_COLUMN, OutputSchema, Suffix
from compass.data.tables.requests import RequestSource
from compass.errors import CompassError

_ANSWERS_ADAPTER = TypeAdapter(dict[str, Answer])
_MAX_CACHED_SCHEMAS = 256


@dataclass(frozen=True)
class RowResult:
    row: Row
    record: Record
    schema: OutputSchema
    """Has no questions for a log line without a valid request."""
    answers: dict[str, Answer]
    """Empty if the row failed."""
    cells: dict[str, Any]


class ResultBuilder:
    """A table has one schema. A log may have any number, so their cache is bounded."""

    def __init__(self, requests: RequestSource, tuned: Sequence[TunedQuestion] = ()) -> None:
        self._requests, self._tuned, self._labels = requests, tuned, OutputLabels(requests)
        self._schemas: LRUCache[tuple, OutputSchema] = LRUCache(_MAX_CACHED_SCHEMAS)
        has_picked_column = PICKED_COLUMN in requests.previous.columns
        self.has_picked_rows = self._labels.has_only_errors or has_picked_column

    def iter_schemas(self) -> Iterator[OutputSchema]:
        """Yield each schema at least once."""
        rows = [Row(0, {})] if self._requests.questions else self._requests.table.iter_rows()
        return (schema for schema, _ in groupby(map(self._get_schema, rows)))

    def check_wording(self) -> None:
        """Reject questions that reword one of the tuned questions."""
        for schema in self.iter_schemas() if self._tuned else ():
            check_wording(self._tuned, schema.questions)

    def build_result(self, row: Row, record: Record) -> RowResult:
        schema = self._get_schema(row)
        answers = _ANSWERS_ADAPTER.validate_python(record.get("answers", {}))
        for question_id, measured in schema.thresholds.items() if answers else ():
            answer = answers[question_id]
            # Format 2 has no `cleared`. Its versions had no gate, so the sureness decides.
            is_sure = answer.sureness >= (measured.threshold or 0)
            if is_sure and question_id in record.get("cleared", answers):
                answers[question_id] = answer.model_copy(update={"clears_threshold": True})
        cells = schema.build_cells(answers or CompassError(record["error"]["message"]))
        # `ok` is resolved, or it would appear to confirm the new answer, which nobody reviewed.
        for question_id, correction in self._labels.get_corrections(row).items():
            cells[Suffix.CORRECTION.get_column(question_id)] = correction
        if self._labels.is_picked(row):
            cells[PICKED_COLUMN] = True
        return RowResult(row, record, schema, answers, cells)

    def _get_schema(self, row: Row) -> OutputSchema:
        questions = self._requests.get_questions(row)
        key = tuple((q, question.fingerprint) for q, question in questions.items())
        if key not in self._schemas:
            self._schemas[key] = OutputSchema(questions, self._tuned)
        return self._schemas[key]
