"""Stores observations and feedback, and withdraws a head whose samples exceed the budget."""

import json
import reprlib
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from compass.data.labels.parser import InvalidLabelError, LabelParser
from compass.errors import NotFound, UsageError
from compass.learning.database import Database
from compass.learning.messages import Observation, ObservedQuestion, Teacher
from compass.learning.policy import Progress
from compass.learning.questions import Counts, EventKind, QuestionRecord, list_questions


def configure_store(database: Database, error_budget: float, encoder_key: str) -> None:
    """Restart every question if its heads were certified for another budget or encoder."""
    with database.open_transaction():
        if database.get_setting("encoder") != encoder_key:
            database.set_setting("encoder", encoder_key)
            database.execute("UPDATE requests SET embedding = NULL")
            _restart_questions(database, "withdrawn", error_budget, keeps_examples=True)
        if database.get_setting("error_budget") != error_budget:
            database.set_setting("error_budget", error_budget)
            _restart_questions(database, "budget_changed", error_budget, keeps_examples=True)


def get_teacher(database: Database) -> Teacher | None:
    fields = database.get_setting("teacher")
    return Teacher(*fields) if fields else None


def record_observations(
    database: Database, observations: Iterable[Observation], max_questions: int
) -> list[tuple[QuestionRecord, Counts]]:
    """Return each observed question, and its added counts. A repeated observation adds none."""
    with database.open_transaction():
        batch = _Batch(database, max_questions)
        for observation in observations:
            if batch.check_teacher(observation):
                batch.add_observation(observation)
        return batch.save_records()


def record_feedback(
    database: Database, tenant: str, request_id: str, state_index: int, labels: Mapping[str, Any]
) -> None:
    """Store all of `labels`, by question id, or else none. They are on disk when this returns."""
    with database.open_transaction():
        rows = database.fetch_rows(
            "SELECT e.id, e.name, e.question_id FROM requests r "
            "JOIN examples e ON e.request = r.id JOIN questions q ON q.id = e.question_id "
            "WHERE r.request_id = ? AND r.state_index = ? AND q.tenant = ?",
            *(request_id, state_index, tenant),
        )
        if not (examples := {row["name"]: row for row in rows}):
            raise NotFound(
                f"No request {reprlib.repr(request_id)} with index={state_index} is recorded for "
                "this key. Only recurring questions to the alias are recorded, for a limited time."
            )
        for name, value in labels.items():
            if (example := examples.get(name)) is None:
                raise UsageError(
                    f"The question {reprlib.repr(name)} is not recorded for this request. "
                    f"Expected one of {reprlib.repr(list(examples))}."
                )
            [record] = list_questions(database, "id = ?", example["question_id"])
            parser = LabelParser(name, record.load_question())
            try:
                label = parser.parse_key(value)
                label = parser.parse_index(value) if label is None else label
            except InvalidLabelError as error:
                raise UsageError(f"{reprlib.repr(name)}: {error}") from None
            database.execute("UPDATE examples SET human_label = ? WHERE id = ?", label, example[0])


def _restart_questions(
    database: Database, event: EventKind, error_budget: float, *, keeps_examples: bool
) -> None:
    last_example_id = database.get_last_example_id()
    for record in list_questions(database):
        progress = record.progress.restart(last_example_id, keeps_examples=keeps_examples)
        record.save_progress(progress.model_copy(update={"error_budget": error_budget}), event)


class _Batch:
    """One transaction's changes. Each question's progress and history are written once."""

    def __init__(self, database: Database, max_questions: int) -> None:
        self._database, self._max_questions = database, max_questions
        self._teacher = get_teacher(database)
        self._error_budget: float = database.get_setting("error_budget")
        self._records: dict[tuple[str, str], QuestionRecord | None] = {}
        self._counts: dict[int, Counts] = defaultdict(Counts)

    def check_teacher(self, observation: Observation) -> bool:
        """Adopt a new teacher. Return False for a late answer from the previous one."""
        if observation.teacher in (None, self._teacher):
            return True
        database = self._database
        if observation.created_at < (database.get_setting("teacher_changed_at") or 0):
            return False
        self.save_records()
        self._teacher = observation.teacher
        database.set_setting("teacher", observation.teacher)
        database.set_setting("teacher_changed_at", min(observation.created_at, time.time()))
        _restart_questions(database, "teacher_changed", self._error_budget, keeps_examples=False)
        return True

    def add_observation(self, observation: Observation) -> None:
        request = None
        for observed in observation.questions:
            record = self._get_record(observation, observed)
            if record and not record.progress.is_paused:
                request = request or self._add_request(observation)
                record.seen_at = max(record.seen_at, observation.created_at)
                self._add_example(record, request, observed)

    def save_records(self) -> list[tuple[QuestionRecord, Counts]]:
        saved = [(r, self._counts[r.id]) for r in self._records.values() if r]
        for record, counts in saved:
            record.save_progress(record.progress)
            if any(counts):
                record.add_counts(counts)
        self._records, self._counts = {}, defaultdict(Counts)
        return saved

    def _get_record(
        self, observation: Observation, observed: ObservedQuestion
    ) -> QuestionRecord | None:
        database, key = self._database, (observation.tenant, observed.key)
        if key not in self._records:
            if database.fetch_value("SELECT count(*) FROM questions") < self._max_questions:
                self._create_record(observation, observed)
            records = list_questions(database, "tenant = ? AND key = ?", *key)
            self._records[key] = records[0] if records else None
        return self._records[key]

    def _create_record(self, observation: Observation, observed: ObservedQuestion) -> None:
        """Do nothing if it exists."""
        database, key = self._database, (observation.tenant, observed.key)
        if database.fetch_value("SELECT id FROM questions WHERE tenant = ? AND key = ?", *key):
            return
        progress = Progress(error_budget=self._error_budget).model_dump_json()
        question_id = database.fetch_value(
            "INSERT INTO questions VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?5, ?6) RETURNING id",
            *(*key, observation.key_name, observed.name, observation.created_at, progress),
        )
        wording = observed.question.model_dump_json(exclude_unset=True)
        database.execute("INSERT INTO wordings VALUES (?, ?)", question_id, wording)

    def _add_request(self, observation: Observation) -> int:
        """Most requests never get a label. For one that does, the embedding can be recomputed."""
        embedding = observation.embedding if observation.teacher else None
        statement = (
            "INSERT INTO requests VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
            "SET embedding = coalesce(embedding, excluded.embedding) RETURNING id"
        )
        return int(
            self._database.fetch_value(
                statement,
                *(observation.request_id, observation.state_index, observation.created_at),
                None if embedding is None else embedding.astype(np.float32).tobytes(),
                json.dumps(observation.state, ensure_ascii=False),
            )
        )

    def _add_example(
        self, record: QuestionRecord, request: int, observed: ObservedQuestion
    ) -> None:
        database, verdict, counts = self._database, observed.head_verdict, Counts()
        statement = "SELECT id, teacher_label FROM examples WHERE request = ? AND question_id = ?"
        if not (rows := database.fetch_rows(statement, request, record.id)):
            rows = database.fetch_rows(
                "INSERT INTO examples (request, question_id, name, is_audit, head_verdict) "
                "VALUES (?, ?, ?, ?, ?) RETURNING id, teacher_label",
                *(request, record.id, observed.name, observed.is_audit, verdict),
            )
            counts = Counts(request_count=1, local_count=int(verdict is not None))
        [(example_id, stored_label)] = rows
        if stored_label is None and (probabilities := observed.teacher_probabilities):
            label = int(np.argmax(probabilities))
            database.execute(
                "UPDATE examples SET teacher_label = ?, teacher_probabilities = ? WHERE id = ?",
                *(label, np.array(probabilities, np.float32).tobytes(), example_id),
            )
            if observed.is_sampled:
                is_error = verdict not in (None, label)
                counts = counts._replace(sampled_count=1, error_count=int(is_error))
                record.progress = record.progress.record_sample(is_error)
        self._counts[record.id] = self._counts[record.id].add_counts(counts)
        if record.progress.detector.has_alarm:
            record.save_progress(record.progress.restart(database.get_last_example_id()), "drift")
