"""The stored record of a question: its progress, its counts over time, and its events."""

import sqlite3
import time
from dataclasses import dataclass
from itertools import batched
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from compass.contract.request import Question
from compass.learning.database import Database
from compass.learning.policy import Progress

_POINT_REQUEST_COUNT = 100
_MAX_POINTS = 400
_MAX_EVENTS = 200
_QUESTION_ADAPTER: TypeAdapter[Question] = TypeAdapter(Question)

type EventKind = Literal[
    "promoted",
    "rejected",
    "drift",
    "withdrawn",
    "teacher_changed",
    "budget_changed",
    "rolled_back",
    "paused",
    "resumed",
]


class Counts(NamedTuple):
    request_count: int = 0
    local_count: int = 0
    """The requests that got a head's answer."""
    sampled_count: int = 0
    """The audits and probes that the teacher answered."""
    error_count: int = 0
    """The sampled requests that got a head's verdict that differs from the teacher's."""

    def add_counts(self, *others: Counts) -> Counts:
        return Counts(*map(sum, zip(self, *others, strict=True)))


_COUNT_COLUMNS = ", ".join(Counts._fields)


@dataclass
class QuestionRecord:
    """Its methods that write must run in a transaction, which also loaded it."""

    database: Database
    id: int
    tenant: str
    key: str
    key_name: str
    name: str
    """The question's id in its first recorded request."""
    seen_at: float
    stage_started_at: float
    progress: Progress

    @classmethod
    def from_row(cls, database: Database, row: sqlite3.Row) -> QuestionRecord:
        fields = dict(row)
        fields["progress"] = Progress.model_validate_json(row["progress"])
        return cls(database, **fields)

    def load_question(self) -> Question:
        statement = "SELECT question FROM wordings WHERE question_id = ?"
        return _QUESTION_ADAPTER.validate_json(self.database.fetch_value(statement, self.id))

    def count_audit_rows(self) -> int:
        """Count those of the current round."""
        statement = "SELECT count(*) FROM examples WHERE question_id = ? AND kind = ? AND id > ?"
        start_id = self.progress.round_start_id
        return int(self.database.fetch_value(statement, self.id, "audit", start_id))

    def save_progress(self, progress: Progress, event: EventKind | None = None) -> None:
        """An event also deletes the heads that can no longer be served or select training rows."""
        if progress.stage_key != self.progress.stage_key:
            self.stage_started_at = time.time()
        self.progress = progress
        self.database.execute(
            "UPDATE questions SET progress = ?, seen_at = ?, stage_started_at = ? WHERE id = ?",
            *(progress.model_dump_json(), self.seen_at, self.stage_started_at, self.id),
        )
        if event:
            self._add_event(event)
            head_ids = [promotion.head_id for promotion in progress.promotions]
            self.database.execute(
                "DELETE FROM heads WHERE question_id = ? AND round_index != ? "
                "AND id NOT IN (SELECT value FROM json_each(?))",
                *(self.id, progress.round_index, str(head_ids)),
            )

    def list_history(self, limit: int = _MAX_POINTS + 1) -> list[tuple[int, float, Counts]]:
        """Return the id, the end time and the counts of the latest intervals, oldest first."""
        rows = self.database.fetch_rows(
            f"SELECT id, time, {_COUNT_COLUMNS} FROM history WHERE question_id = ? "
            "ORDER BY id DESC LIMIT ?",
            *(self.id, limit),
        )
        return [(row[0], row[1], Counts(*row[2:])) for row in reversed(rows)]

    def add_counts(self, counts: Counts) -> None:
        for point_id, _, last_counts in self.list_history(1):
            if last_counts.request_count < _POINT_REQUEST_COUNT or not counts.request_count:
                return self._write_point(point_id, self.seen_at, last_counts.add_counts(counts))
        self._write_point(None, self.seen_at, counts)
        if len(history := self.list_history()) > _MAX_POINTS:
            pairs = batched(history[: _MAX_POINTS // 2], 2, strict=True)
            for older, (point_id, end_time, newer) in pairs:
                self.database.execute("DELETE FROM history WHERE id = ?", older[0])
                self._write_point(point_id, end_time, newer.add_counts(older[2]))

    def _write_point(self, point_id: int | None, end_time: float, counts: Counts) -> None:
        statement = "INSERT OR REPLACE INTO history VALUES (?, ?, ?, ?, ?, ?, ?)"
        self.database.execute(statement, point_id, self.id, end_time, *counts)

    def _add_event(self, kind: EventKind) -> None:
        """A head's event gets its `version` when that is published."""
        changes_head = kind in ("promoted", "rolled_back", "resumed")
        promotion = self.progress.promotion if changes_head else None
        head = (promotion.head_id, promotion.coverage, promotion.threshold) if promotion else None
        self.database.execute(
            "INSERT INTO events (question_id, time, kind, head_id, coverage, threshold, "
            "request_count) SELECT ?1, ?2, ?3, ?4, ?5, ?6, total(request_count) FROM history "
            "WHERE question_id = ?1",
            *(self.id, time.time(), kind, *(head or (None, None, None))),
        )
        self.database.execute(
            "DELETE FROM events WHERE id IN "
            "(SELECT id FROM events WHERE question_id = ? ORDER BY id DESC LIMIT -1 OFFSET ?)",
            *(self.id, _MAX_EVENTS),
        )


def list_questions(
    database: Database, condition: str = "true", *parameters: object
) -> list[QuestionRecord]:
    """`condition` is SQL on the table `questions`."""
    statement = f"SELECT * FROM questions WHERE {condition} ORDER BY id"
    rows = database.fetch_rows(statement, *parameters)
    return [QuestionRecord.from_row(database, row) for row in rows]
