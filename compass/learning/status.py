"""The status of a learning directory, which is also the body of `GET /v1/learning`."""

from typing import Literal

from pydantic import BaseModel

from compass.contract.request import QuestionType
from compass.learning.database import Database
from compass.learning.questions import Counts, EventKind, QuestionRecord, list_questions
from compass.learning.recorder import get_teacher
from compass.learning.versions import StoredVersion, find_current_versions, list_versions


class _Counts(BaseModel):
    request_count: int
    local_count: int
    """The requests that got a head's answer."""
    sampled_count: int
    """The audits and probes that the teacher answered."""
    error_count: int
    """The sampled requests that got a head's verdict that differs from the teacher's."""


class HistoryPoint(_Counts):
    """The counts of one interval."""

    time: float
    """Its end, in seconds since the epoch."""


class Event(BaseModel):
    time: float
    request_count: int
    """The question's total at that time."""
    kind: EventKind
    version: str | None
    coverage: float | None
    threshold: float | None
    """These three are set if the event put a head into service."""


class QuestionStatus(_Counts):
    """The counts are totals."""

    id: str
    key: str
    """The wording key."""
    key_name: str
    """The name of the API key, if it has one."""
    type: QuestionType
    state: Literal["learning", "serving", "paused"]
    version: str | None
    threshold: float | None
    certified_coverage: float | None
    error_bound: float | None
    audit_rate: float
    """The probability that a request is sampled now, probes included."""
    audit_count: int
    required_audit_count: int
    """The next head is fitted and tested when `audit_count` reaches it."""
    label_count: int
    feedback_count: int
    history: list[HistoryPoint]
    events: list[Event]


class LearningStatus(BaseModel):
    teacher: str | None
    """None until it has answered a recorded request."""
    error_budget: float
    size_bytes: int
    """Of the whole directory."""
    questions: list[QuestionStatus]


def build_status(database: Database, tenant: str | None = None) -> LearningStatus:
    """List the questions of `tenant`, or by default those of all."""
    with database.open_transaction(is_read_only=True):
        records, versions = list_questions(database), list_versions(database)
        current, teacher = find_current_versions(records, versions), get_teacher(database)
        return LearningStatus(
            teacher=teacher.name if teacher else None,
            error_budget=database.get_setting("error_budget"),
            size_bytes=measure_directory(database),
            questions=[
                _describe_question(record, current.get(record.tenant))
                for record in records
                if tenant in (None, record.tenant)
            ],
        )


def measure_directory(database: Database) -> int:
    """Return the bytes of the database and the versions."""
    version_bytes = database.fetch_value("SELECT total(size_bytes) FROM versions")
    return database.measure_size() + int(version_bytes)


def _describe_question(record: QuestionRecord, version: StoredVersion | None) -> QuestionStatus:
    database, progress, history = record.database, record.progress, record.list_history()
    version_name = version.name if version and record.id in version.head_ids else None
    promotion = progress.promotion
    count_examples = "SELECT count(*) FROM examples WHERE question_id = ? AND "
    events = database.fetch_rows(
        "SELECT * FROM events WHERE question_id = ? ORDER BY id", record.id
    )
    return QuestionStatus(
        **Counts().add_counts(*(counts for _, _, counts in history))._asdict(),
        id=record.name,
        key=record.key,
        key_name=record.key_name,
        type=record.load_question().type,
        state="paused" if progress.is_paused else "serving" if version_name else "learning",
        version=version_name,
        threshold=promotion.threshold if promotion else None,
        certified_coverage=promotion.coverage if promotion else None,
        error_bound=promotion.error_bound if promotion else None,
        audit_rate=progress.sample_rate,
        audit_count=record.count_audit_rows(),
        required_audit_count=progress.required_audit_count,
        label_count=database.fetch_value(
            count_examples + "kind IN ('audit', 'feedback', 'labelled')", record.id
        ),
        feedback_count=database.fetch_value(count_examples + "human_label IS NOT NULL", record.id),
        history=[HistoryPoint(time=time, **counts._asdict()) for _, time, counts in history],
        events=[Event(**event) for event in events],
    )
