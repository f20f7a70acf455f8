"""Loads a due question's training job from the database, and commits its result."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load, save

from compass.contract.request import Question, format_content
from compass.contract.tuned import Measured
from compass.learning.database import Database
from compass.learning.questions import EventKind, QuestionRecord, list_questions
from compass.learning.trainer import (
    NO_LABEL,
    Examples,
    GatedHead,
    RoundHead,
    TrainingJob,
    TrainingResult,
)
from compass.runtime.encoder_head import EncoderHead, Gate

_MAX_ROWS_PER_KIND = 6000
_TENSOR_PREFIX = "gate"

# ?1 is the question, ?2 `training_start_id`, ?3 `round_start_id` and ?4 the last example. Up to ?5,
# rows are limited in number. Which later rows exist depends on the round's audit rows, as its
# probes do, so a limit that counted them would make the training rows depend on those too.
_SELECT_IDS = "SELECT id FROM examples WHERE question_id = ?1 AND id > ?2 AND id <= ?4 AND "
_LATEST = f" ORDER BY id DESC LIMIT {_MAX_ROWS_PER_KIND}"
_JOB_EXAMPLES = (
    "FROM examples e JOIN requests r ON r.id = e.request WHERE e.id IN ("
    + " UNION ALL ".join(
        f"SELECT * FROM ({_SELECT_IDS}{condition})"
        for condition in (
            "kind = 'audit' AND id > ?3",
            "kind = 'audit' AND id <= ?3" + _LATEST,
            "kind = 'feedback' AND id <= ?5" + _LATEST,
            "kind = 'labelled' AND id <= ?5 AND (id <= ?3 OR head_verdict IS NULL)" + _LATEST,
            "kind IN ('feedback', 'labelled') AND id > ?5",
        )
    )
    + ")"
)


class DueQuestion(NamedTuple):
    record: QuestionRecord
    question: Question
    last_example_id: int

    def fetch_rows(self, columns: str, suffix: str) -> list[sqlite3.Row]:
        progress = self.record.progress
        bounds = progress.training_start_id, progress.round_start_id, self.last_example_id
        limited_id = (
            self.last_example_id if progress.renewal_audit_rate else progress.round_start_id
        )
        statement = f"SELECT {columns} {_JOB_EXAMPLES} {suffix}"
        return self.record.database.fetch_rows(statement, self.record.id, *bounds, limited_id)


def find_due_question(database: Database, skipped_ids: Collection[int] = ()) -> DueQuestion | None:
    """Return the question that has waited longest, of those with enough audit rows for a test."""
    with database.open_transaction(is_read_only=True):
        for record in sorted(list_questions(database), key=lambda r: r.stage_started_at):
            if record.progress.is_paused or record.id in skipped_ids:
                continue
            if record.count_audit_rows() >= record.progress.required_audit_count:
                return DueQuestion(record, record.load_question(), _find_last_example(record))
    return None


def list_unembedded(database: Database, after_id: int, limit: int) -> tuple[dict[int, str], int]:
    """Return by request the texts that later labelled examples need, and the last id scanned."""
    rows = database.fetch_rows(
        "SELECT e.id, r.id, iif(e.kind != 'unlabelled' AND r.embedding IS NULL, r.state, NULL) "
        "FROM examples e JOIN requests r ON r.id = e.request WHERE e.id > ? ORDER BY e.id LIMIT ?",
        *(after_id, limit),
    )
    return _parse_texts(row[1:] for row in rows if row[2]), rows[-1][0] if rows else after_id


def list_missing_embeddings(due: DueQuestion, limit: int) -> dict[int, str]:
    """Return by request the texts that must be embedded before `load_job`."""
    return _parse_texts(due.fetch_rows("r.id, r.state", f"AND r.embedding IS NULL LIMIT {limit}"))


def store_embeddings(database: Database, embeddings: Mapping[int, np.ndarray]) -> None:
    with database.open_transaction():
        for request, embedding in embeddings.items():
            content = embedding.astype(np.float32).tobytes()
            database.execute("UPDATE requests SET embedding = ? WHERE id = ?", content, request)


def load_job(due: DueQuestion) -> TrainingJob | None:
    """Return None if an embedding is missing, or the question has changed since it was due."""
    database, progress = due.record.database, due.record.progress
    with database.open_transaction(is_read_only=True):
        rows = due.fetch_rows(
            "r.embedding, e.id, e.is_audit, e.head_verdict IS NULL, "
            f"coalesce(e.teacher_label, {NO_LABEL}), coalesce(e.human_label, {NO_LABEL})",
            "ORDER BY e.id",
        )
        if not (rows and all(row[0] for row in rows) and _reload_record(due)):
            return None
        heads = database.fetch_rows("SELECT * FROM heads WHERE question_id = ?", due.record.id)
    embeddings = np.stack([np.frombuffer(row[0], np.float32) for row in rows])
    ids, is_audit, is_escalated, *labels = np.array([row[1:] for row in rows]).T
    round_heads, served_head = [], None
    for row in heads:
        head, gate = parse_head(row["tensors"])
        if row["round_index"] == progress.round_index:
            round_heads.append(RoundHead(head, row["last_example_id"]))
        if gate and progress.promotion and progress.promotion.head_id == row["id"]:
            served_head = GatedHead(head, gate)
    examples = Examples(ids, embeddings, is_audit > 0, is_escalated > 0, *labels)
    return TrainingJob(progress, examples, round_heads, served_head)


def commit_result(due: DueQuestion, result: TrainingResult) -> None:
    """Discard `result` if the question was restarted, rolled back or deleted during the fit."""
    database = due.record.database
    with database.open_transaction():
        if (record := _reload_record(due)) is None:
            return
        head_id, last_example_id = _store_head(due, result), database.get_last_example_id()
        event: EventKind = "withdrawn" if result.withdraws_served_head else "rejected"
        progress = result.advance_progress(record.progress, head_id, last_example_id)
        record.save_progress(progress, "promoted" if result.certificate else event)


def parse_head(content: bytes) -> tuple[EncoderHead, Gate | None]:
    """A head that was not promoted has no gate."""
    tensors = load(content)
    head = EncoderHead(*(tensors.pop(name) for name in EncoderHead._fields))
    return head, Gate.from_tensors(tensors, _TENSOR_PREFIX) if tensors else None


def _find_last_example(record: QuestionRecord) -> int:
    """After a backlog, a job ends at twice the required audit rows, which bounds its size."""
    progress = record.progress
    example_id = record.database.fetch_value(
        "SELECT id FROM examples WHERE question_id = ? AND kind = 'audit' AND id > ? "
        "ORDER BY id LIMIT 1 OFFSET ?",
        *(record.id, progress.round_start_id, 2 * progress.required_audit_count),
    )
    return example_id or record.database.get_last_example_id()


def _store_head(due: DueQuestion, result: TrainingResult) -> int:
    if result.candidate is None:
        return 0
    progress, (head, gate), measured = due.record.progress, result.candidate, None
    tensors = {name: np.ascontiguousarray(t, np.float32) for name, t in head._asdict().items()}
    if result.certificate and result.summary:
        tensors |= gate.to_tensors(_TENSOR_PREFIX)
        measured = Measured(
            n_labels=result.training_count,
            labelled_by="model",
            accuracy=result.summary.accuracy,
            calibration_error=result.summary.calibration_error,
            threshold=result.certificate.threshold,
            error_budget=progress.error_budget,
        ).model_dump_json()
    return int(
        due.record.database.fetch_value(
            "INSERT INTO heads VALUES (NULL, ?, ?, ?, ?, ?) RETURNING id",
            *(due.record.id, progress.round_index, due.last_example_id, measured, save(tensors)),
        )
    )


def _reload_record(due: DueQuestion) -> QuestionRecord | None:
    records = list_questions(due.record.database, "id = ?", due.record.id)
    return next((r for r in records if r.progress.stage_key == due.record.progress.stage_key), None)


def _parse_texts(rows: Iterable[Iterable]) -> dict[int, str]:
    return {request: format_content(json.loads(state)) for request, state in rows}
