"""An operator's commands on a learning directory. A running server follows within a second."""

import json
import reprlib
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from compass.contract.request import Question
from compass.contract.tuned import compute_wording_key
from compass.data.formats.atomic import write_atomically
from compass.data.tables.output_schema import PICKED_COLUMN
from compass.errors import Unavailable, UsageError
from compass.learning.database import DATABASE_FILE, Database
from compass.learning.questions import QuestionRecord, list_questions
from compass.learning.status import LearningStatus, build_status
from compass.learning.versions import delete_questions, delete_unlisted_directories

_MIN_KEY_PREFIX_CHARS = 6
_EXPORT_PAGE_ROWS = 500


class LearningDirectory:
    """The commands take the ids that `select_questions` returns."""

    def __init__(self, directory: Path) -> None:
        self._database = Database(directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._database.close()

    def get_status(self) -> LearningStatus:
        return build_status(self._database)

    def select_questions(
        self,
        names: Collection[str] = (),
        questions: Mapping[str, Question] | None = None,
        key_name: str | None = None,
    ) -> list[int]:
        """Select by `names` (ids, or prefixes of wording keys) and `questions`, or else all."""
        records = [r for r in list_questions(self._database) if key_name in (None, r.key_name)]
        if not names and questions is None:
            return [record.id for record in records]
        keys = set(map(compute_wording_key, (questions or {}).values()))
        selected = {record.id for record in records if record.key in keys}
        if questions is not None and not selected:
            raise UsageError(f"{self._database.directory} has none of these questions.")
        for name in names:
            matches = [record for record in records if record.name == name]
            if not matches and len(name) >= _MIN_KEY_PREFIX_CHARS:
                matches = [record for record in records if record.key.startswith(name)]
            if not matches:
                raise UsageError(
                    f"{self._database.directory} has no question {reprlib.repr(name)}."
                )
            selected.update(record.id for record in matches)
        return sorted(selected)

    def pause_questions(self, question_ids: Collection[int]) -> None:
        """The teacher answers them, and they are not recorded."""
        self._set_paused(question_ids, True)

    def resume_questions(self, question_ids: Collection[int]) -> None:
        self._set_paused(question_ids, False)

    def roll_back_questions(self, question_ids: Collection[int]) -> None:
        """Return each to its previous head, or else to the teacher. Learning continues."""
        with self._open_transaction():
            last_example_id = self._database.get_last_example_id()
            for record in self._load_records(question_ids):
                if record.progress.promotion:
                    record.save_progress(record.progress.roll_back(last_example_id), "rolled_back")

    def delete_questions(self, question_ids: Collection[int]) -> None:
        """Delete their examples, heads and versions, and each state that no other question uses."""
        with self._open_transaction():
            delete_questions(self._database, question_ids)
        with self._open_transaction():
            delete_unlisted_directories(self._database)

    def delete_request(self, request_id: str) -> int:
        """Delete its states and labels, and return the number of states. Heads do not change."""
        with self._open_transaction():
            statement = "DELETE FROM requests WHERE request_id = ?"
            return self._database.execute(statement, request_id).rowcount

    def export_log(self, path: Path, question_ids: Collection[int]) -> int:
        """Write the current teacher's labels and the feedback as cases, and return their number.

        Only audit rows are a uniform sample. The others are marked so that no metric uses them.
        """
        case_count, source = 0, self._database.directory / DATABASE_FILE
        with (
            write_atomically(path, [source]) as temp_path,
            temp_path.open("w", encoding="utf-8") as file,
        ):
            for record in self._load_records(question_ids):
                for case in self._iterate_cases(record):
                    file.write(json.dumps(case, ensure_ascii=False) + "\n")
                    case_count += 1
        return case_count

    def _iterate_cases(self, record: QuestionRecord) -> Iterator[dict[str, Any]]:
        """Each page is read separately, since a reader blocks the learner's commits."""
        question, last_id = record.load_question(), record.progress.training_start_id
        keys = [option.key for option in question.options]
        questions = {record.name: question.model_dump(exclude_unset=True)}
        while rows := self._database.fetch_rows(
            "SELECT e.*, r.request_id, r.state_index, r.state FROM examples e "
            "JOIN requests r ON r.id = e.request WHERE e.id > ? AND +e.question_id = ? "
            "AND e.kind != 'unlabelled' ORDER BY e.id LIMIT ?",
            *(last_id, record.id, _EXPORT_PAGE_ROWS),
        ):
            for row in rows:
                labels: list[tuple[Any, bool]] = []
                if content := row["teacher_probabilities"]:
                    probabilities = np.frombuffer(content, np.float32).tolist()
                    by_key = {k: round(p, 6) for k, p in zip(keys, probabilities, strict=True)}
                    labels.append(({k: p for k, p in by_key.items() if p}, bool(row["is_audit"])))
                if row["human_label"] is not None:
                    labels.append((keys[row["human_label"]], False))
                for label, is_audit in labels:
                    yield {
                        "id": f"{row['request_id']}/{row['state_index']}",
                        "state": json.loads(row["state"]),
                        "questions": questions,
                        "labels": {record.name: label},
                        "audit": is_audit,
                        PICKED_COLUMN: not is_audit,
                    }
            last_id = rows[-1]["id"]

    def _set_paused(self, question_ids: Collection[int], is_paused: bool) -> None:
        with self._open_transaction():
            for record in self._load_records(question_ids):
                if record.progress.is_paused != is_paused:
                    progress = record.progress.model_copy(update={"is_paused": is_paused})
                    record.save_progress(progress, "paused" if is_paused else "resumed")

    def _load_records(self, question_ids: Collection[int]) -> list[QuestionRecord]:
        return [record for record in list_questions(self._database) if record.id in question_ids]

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        try:
            with self._database.open_transaction():
                yield
        except sqlite3.OperationalError as error:
            raise Unavailable(f"Cannot write to {self._database.directory}: {error}.") from None
