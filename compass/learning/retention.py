"""Keeps a learning directory within its limits on bytes, age and the number of questions."""

import time
from collections import Counter
from typing import NamedTuple

from compass.learning.database import Database
from compass.learning.questions import list_questions
from compass.learning.versions import delete_questions, delete_unlisted_directories, trim_versions

DAY_S = 86_400
_MAX_CHUNK_ROWS = 200
# The group of one question's examples with the greatest weighted count loses its oldest first.
_EVICTION_WEIGHTS = {"unlabelled": 4.0, "labelled": 1.0, "audit": 0.25, "feedback": 0.01}


class StoreLimits(NamedTuple):
    max_bytes: int
    max_age_s: float
    max_questions: int

    @property
    def max_database_bytes(self) -> int:
        """Writes fail beyond it. With the versions' share, it leaves a tenth for the journal."""
        return self.max_bytes * 6 // 10

    @property
    def max_version_bytes(self) -> int:
        return self.max_bytes * 3 // 10


def enforce_size(database: Database, limits: StoreLimits) -> None:
    """From 90% of the database's limit, delete examples down to 80%, in short transactions."""
    if database.measure_size() <= 0.9 * limits.max_database_bytes:
        return
    rows = database.fetch_rows("SELECT question_id, kind, count(*) FROM examples GROUP BY 1, 2")
    counts = Counter({(question_id, kind): count for question_id, kind, count in rows})
    chunk_size = min(_MAX_CHUNK_ROWS, counts.total() // 50 + 1)
    while counts and database.measure_size() > 0.8 * limits.max_database_bytes:
        group = max(counts, key=lambda group: counts[group] * _EVICTION_WEIGHTS[group[1]])
        database.execute(
            "DELETE FROM examples WHERE id IN "
            "(SELECT id FROM examples WHERE question_id = ? AND kind = ? ORDER BY id LIMIT ?)",
            *(*group, chunk_size),
        )
        counts -= Counter({group: chunk_size})


def enforce_age(database: Database, limits: StoreLimits, now: float | None = None) -> None:
    """Delete expired requests, versions and questions, and mark the stages that are overdue."""
    now = time.time() if now is None else now
    cutoff = now - limits.max_age_s
    statement = (
        "DELETE FROM requests WHERE id IN (SELECT id FROM requests WHERE created_at < ? LIMIT ?)"
    )
    while database.execute(statement, cutoff, _MAX_CHUNK_ROWS).rowcount:
        pass
    with database.open_transaction():
        # A paused question is kept, or its next request would start it again.
        records = [r for r in list_questions(database) if not r.progress.is_paused]
        expired_ids = [record.id for record in records if record.seen_at < cutoff]
        idle = [r for r in records if not r.progress.promotion and r.seen_at < now - DAY_S]
        if idle and database.fetch_value("SELECT count(*) FROM questions") >= limits.max_questions:
            expired_ids.append(min(idle, key=lambda record: record.seen_at).id)
        for record in records:
            if not record.progress.is_overdue and record.stage_started_at < now - DAY_S:
                record.save_progress(record.progress.model_copy(update={"is_overdue": True}))
        delete_questions(database, expired_ids)
        trim_versions(database, limits.max_version_bytes, min_replaced_at=cutoff)
    with database.open_transaction():
        delete_unlisted_directories(database)
