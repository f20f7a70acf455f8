"""The SQLite database in a learning directory, which only its owner can access."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from compass.errors import UsageError

DATABASE_FILE = "learning.sqlite"
_LOCK_FILE = "learner.lock"
_SCHEMA_VERSION = 1
_LOCK_TIMEOUT_S = 30

# AUTOINCREMENT never reuses an id. The policy relies on that to tell the rounds' examples apart.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE questions (
    id INTEGER PRIMARY KEY AUTOINCREMENT, tenant TEXT NOT NULL, key TEXT NOT NULL,
    key_name TEXT NOT NULL, name TEXT NOT NULL, seen_at REAL NOT NULL,
    stage_started_at REAL NOT NULL, progress TEXT NOT NULL, UNIQUE (tenant, key)
);
CREATE TABLE wordings (
    question_id INTEGER PRIMARY KEY REFERENCES questions ON DELETE CASCADE, question TEXT NOT NULL
);
CREATE TABLE requests (
    id INTEGER PRIMARY KEY AUTOINCREMENT, request_id TEXT NOT NULL, state_index INTEGER NOT NULL,
    created_at REAL NOT NULL, embedding BLOB, state TEXT NOT NULL, UNIQUE (request_id, state_index)
);
CREATE INDEX requests_by_age ON requests (created_at);
CREATE TABLE examples (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    request INTEGER NOT NULL REFERENCES requests ON DELETE CASCADE,
    question_id INTEGER NOT NULL REFERENCES questions ON DELETE CASCADE,
    name TEXT NOT NULL, is_audit INTEGER NOT NULL, head_verdict INTEGER,
    teacher_label INTEGER, human_label INTEGER, teacher_probabilities BLOB,
    kind TEXT AS (CASE
        WHEN is_audit AND teacher_label IS NOT NULL THEN 'audit'
        WHEN human_label IS NOT NULL THEN 'feedback'
        WHEN teacher_label IS NOT NULL THEN 'labelled'
        ELSE 'unlabelled' END),
    UNIQUE (request, question_id)
);
CREATE INDEX examples_by_kind ON examples (question_id, kind, id);
CREATE INDEX examples_with_feedback ON examples (question_id) WHERE human_label IS NOT NULL;
CREATE TRIGGER delete_unused_request AFTER DELETE ON examples BEGIN
    DELETE FROM requests
    WHERE id = old.request AND NOT EXISTS (SELECT 1 FROM examples WHERE request = old.request);
END;
CREATE TABLE heads (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    question_id INTEGER NOT NULL REFERENCES questions ON DELETE CASCADE,
    round_index INTEGER NOT NULL, last_example_id INTEGER NOT NULL,
    measured TEXT, tensors BLOB NOT NULL
);
CREATE INDEX heads_by_question ON heads (question_id);
CREATE TABLE versions (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL,
    created_at REAL NOT NULL, size_bytes INTEGER NOT NULL, head_ids TEXT NOT NULL
);
CREATE TABLE history (
    id INTEGER PRIMARY KEY, question_id INTEGER NOT NULL REFERENCES questions ON DELETE CASCADE,
    time REAL NOT NULL, request_count INTEGER NOT NULL, local_count INTEGER NOT NULL,
    sampled_count INTEGER NOT NULL, error_count INTEGER NOT NULL
);
CREATE INDEX history_by_question ON history (question_id);
CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    question_id INTEGER NOT NULL REFERENCES questions ON DELETE CASCADE,
    time REAL NOT NULL, request_count INTEGER NOT NULL, kind TEXT NOT NULL,
    head_id INTEGER, version TEXT, coverage REAL, threshold REAL
);
CREATE INDEX events_by_question ON events (question_id);
PRAGMA user_version = {_SCHEMA_VERSION};
COMMIT;
"""


def prepare_directory(directory: Path) -> None:
    """Create `directory` and an empty database file, or check them, and make both private."""
    path = directory / DATABASE_FILE
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists() and any(p.name != "lost+found" for p in directory.iterdir()):
            raise UsageError(
                f"{directory} is not empty, and has no {DATABASE_FILE}. Choose a new directory."
            )
        directory.chmod(0o700)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError as error:
        raise UsageError(f"Cannot use {directory} for learning: {error.strerror}.") from None


def lock_directory(directory: Path, timeout_s: float) -> BaseFileLock:
    """Prepare `directory`, and return its acquired lock. Two learners would reset each other."""
    prepare_directory(directory)
    lock = FileLock(directory / _LOCK_FILE, mode=0o600, thread_local=False)
    try:
        lock.acquire(timeout_s)
    except Timeout:
        raise UsageError(f"Another server is learning in {directory}.") from None
    return lock


class Database:
    """One connection, for one thread at a time. Several processes may each have one.

    A commit is on disk when it returns. Deleted content is overwritten with zeros, and there is a
    rollback journal instead of a write-ahead log, which would retain copies of deleted pages.
    """

    def __init__(self, directory: Path, *, creates_schema: bool = False) -> None:
        self.directory, path = directory, directory / DATABASE_FILE
        try:
            self._connection = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode=rw",
                timeout=_LOCK_TIMEOUT_S,
                uri=True,
                autocommit=True,
                check_same_thread=False,
            )
            self._connection.row_factory = sqlite3.Row
            self._connection.executescript(
                "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; "
                "PRAGMA synchronous = EXTRA; PRAGMA temp_store = MEMORY;"
            )
            if creates_schema and self.fetch_value("PRAGMA user_version") == 0:
                self._connection.executescript(_SCHEMA)
            schema_version = self.fetch_value("PRAGMA user_version")
        except sqlite3.Error as error:
            raise UsageError(f"{directory} is not a usable learning directory: {error}.") from None
        if schema_version != _SCHEMA_VERSION:
            self.close()
            raise UsageError(f"{path} has {schema_version=}. Expected {_SCHEMA_VERSION}.")

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def open_transaction(self, *, is_read_only: bool = False) -> Iterator[None]:
        self.execute("BEGIN" if is_read_only else "BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            if self._connection.in_transaction:  # on a full disk, SQLite may have rolled back
                self.execute("ROLLBACK")

    def execute(self, statement: str, *parameters: Any) -> sqlite3.Cursor:
        return self._connection.execute(statement, parameters)

    def fetch_rows(self, statement: str, *parameters: Any) -> list[sqlite3.Row]:
        return self.execute(statement, *parameters).fetchall()

    def fetch_value(self, statement: str, *parameters: Any) -> Any:
        """Return the first column of the first row, or None."""
        rows = self.fetch_rows(statement, *parameters)
        return rows[0][0] if rows else None

    def get_setting(self, name: str) -> Any:
        value = self.fetch_value("SELECT value FROM settings WHERE name = ?", name)
        return json.loads(value or "null")

    def set_setting(self, name: str, value: Any) -> None:
        self.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, json.dumps(value))

    def get_last_example_id(self) -> int:
        return self.fetch_value("SELECT seq FROM sqlite_sequence WHERE name = 'examples'") or 0

    def measure_size(self) -> int:
        """Return the size of the database file in bytes."""
        return int(self.fetch_value("PRAGMA page_count") * self.fetch_value("PRAGMA page_size"))

    def limit_size(self, max_bytes: int) -> None:
        """A write that would exceed `max_bytes` fails as if the disk were full."""
        self.execute(f"PRAGMA max_page_count = {max_bytes // self.fetch_value('PRAGMA page_size')}")
