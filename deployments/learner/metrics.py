"""The learner's metrics. A question is labelled by its wording key, never by a caller's text."""

from collections.abc import Iterable

from ray.serve.metrics import Counter, Gauge

from compass.learning.database import Database
from compass.learning.questions import Counts, QuestionRecord, list_questions
from compass.learning.status import measure_directory

_PREFIX = "compass_learning_"
_TAGS = ("question", "key_name")
_KEY_CHARS = 12
_WINDOW_POINTS = 20
_COUNTERS = {  # in the order of `Counts`
    "decisions": "Recorded questions.",
    "local_decisions": "Recorded questions that a head answered.",
    "sampled_decisions": "Audits and probes that the teacher answered.",
    "audit_errors": "Samples on which a head's verdict differed from the teacher's.",
}
_GAUGES = {
    "certified_coverage": "The served head's coverage of the rows that certified it.",
    "error_bound": "The served head's certified bound on its error rate.",
    "coverage": "The fraction of recent requests that a head answered.",
    "audited_error": "The fraction of recent samples that were errors.",
    "audit_rate": "The probability that a request is sampled.",
}


class LearnerMetrics:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._counters = [Counter(_PREFIX + name, text, _TAGS) for name, text in _COUNTERS.items()]
        self._gauges = [Gauge(_PREFIX + name, text, _TAGS) for name, text in _GAUGES.items()]
        self._events = Counter(_PREFIX + "events", "Promotions and withdrawals.", (*_TAGS, "kind"))
        self._failures = Counter(_PREFIX + "failures", "Failed operations.", ("operation",))
        self._error_budget = Gauge(_PREFIX + "error_budget", "The error budget.")
        self._store_bytes = Gauge(_PREFIX + "store_bytes", "The size of the learning directory.")
        self._last_event_id = database.fetch_value("SELECT max(id) FROM events") or 0
        self._series: set[tuple[str, str]] = set()

    def record_counts(self, entries: Iterable[tuple[QuestionRecord, Counts]]) -> None:
        for record, counts in entries:
            for counter, count in zip(self._counters, counts, strict=True):
                if count:
                    counter.inc(count, _build_tags(_get_series(record)))

    def record_failure(self, operation: str) -> None:
        self._failures.inc(1, {"operation": operation})

    def update_gauges(self) -> None:
        """It reads the database, so it must run on the database's thread."""
        database = self._database
        self._error_budget.set(database.get_setting("error_budget"))
        self._store_bytes.set(measure_directory(database))
        records = {record.id: record for record in list_questions(database)}
        values = {_get_series(record): _compute_gauges(record) for record in records.values()}
        for series in self._series | values.keys():
            for index, gauge in enumerate(self._gauges):
                gauge.set(values[series][index] if series in values else 0, _build_tags(series))
        self._series = set(values)
        statement = "SELECT id, question_id, kind FROM events WHERE id > ? ORDER BY id"
        for event_id, question_id, kind in database.fetch_rows(statement, self._last_event_id):
            self._last_event_id = event_id
            if record := records.get(question_id):
                self._events.inc(1, _build_tags(_get_series(record)) | {"kind": kind})


def _compute_gauges(record: QuestionRecord) -> list[float]:
    """Return them in the order of `_GAUGES`."""
    progress = record.progress
    promotion = None if progress.is_paused else progress.promotion
    recent = Counts().add_counts(*(point[2] for point in record.list_history(_WINDOW_POINTS)))
    return [
        promotion.coverage if promotion else 0.0,
        promotion.error_bound if promotion else 0.0,
        recent.local_count / max(1, recent.request_count),
        recent.error_count / max(1, recent.sampled_count),
        0.0 if progress.is_paused else progress.sample_rate,
    ]


def _get_series(record: QuestionRecord) -> tuple[str, str]:
    return record.key[:_KEY_CHARS], record.key_name


def _build_tags(series: tuple[str, str]) -> dict[str, str]:
    return dict(zip(_TAGS, series, strict=True))
