"""A cache of features beside `tune`'s output, so that tuning again reads only new states."""

import hashlib
import json
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

logger = logging.getLogger(__name__)

CACHE_FILE = ".compass-features.sqlite"
MAX_CACHE_BYTES = 2 * 10**9
_FORMAT_VERSION = 1  # a part of every key
_FLUSH_INTERVAL_S = 5.0
_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS usage (key BLOB PRIMARY KEY, size INTEGER, used_at REAL);
"""
_EVICTED_KEYS = """
    SELECT key FROM (SELECT key, sum(size) OVER (ORDER BY used_at DESC, key) AS total FROM usage)
    WHERE total > ?
"""

type Tensors = dict[str, np.ndarray]


def compute_cache_key(*parts: object) -> bytes:
    """The cache holds no text: a state occurs only in these digests."""
    return hashlib.sha256(json.dumps([_FORMAT_VERSION, *parts]).encode()).digest()


class FeatureCache:
    """Only its owner can read it. It evicts the least recently used entries.

    A cache that cannot be read or written is disabled, and costs only time.
    """

    def __init__(self, directory: Path, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self.path, self._max_bytes, self._is_enabled = directory / CACHE_FILE, max_bytes, True

    def read_entries(self, keys: Iterable[bytes]) -> dict[bytes, Tensors]:
        entries: dict[bytes, Tensors] = {}
        if not (self._is_enabled and self.path.exists()):
            return entries
        with self._handle_errors(), self._connect() as connection:
            for key in keys:
                query = connection.execute("SELECT value FROM entries WHERE key = ?", [key])
                if row := query.fetchone():
                    entries[key] = load(row[0])
            rows = [(time.time(), key) for key in entries]
            connection.executemany("UPDATE usage SET used_at = ? WHERE key = ?", rows)
        return entries

    def write_entries(self, entries: dict[bytes, Tensors]) -> None:
        if not (self._is_enabled and entries):
            return
        with self._handle_errors(), self._connect() as connection:
            for key, tensors in entries.items():
                value = save({name: np.ascontiguousarray(t) for name, t in tensors.items()})
                connection.execute("REPLACE INTO entries VALUES (?, ?)", [key, value])
                usage = key, len(value), time.time()
                connection.execute("REPLACE INTO usage VALUES (?, ?, ?)", usage)
            evicted = connection.execute(_EVICTED_KEYS, [self._max_bytes]).fetchall()
            connection.executemany("DELETE FROM entries WHERE key = ?", evicted)
            connection.executemany("DELETE FROM usage WHERE key = ?", evicted)

    def map_cached[T](
        self,
        compute: Callable[[list[T]], Iterator[Tensors]],
        items: Sequence[T],
        keys: Sequence[bytes],
    ) -> Iterator[Tensors]:
        """Yield each item's tensors. New ones are saved periodically, in case of interruption."""
        cached = self.read_entries(keys)
        missing = [item for item, key in zip(items, keys, strict=True) if key not in cached]
        computed, flushed_at = compute(missing) if missing else iter(()), time.monotonic()
        unsaved: dict[bytes, Tensors] = {}
        for index, key in enumerate(keys, 1):
            if (tensors := cached.get(key)) is None:
                tensors = unsaved[key] = next(computed)
            if index == len(keys) or time.monotonic() - flushed_at > _FLUSH_INTERVAL_S:
                self.write_entries(unsaved)
                unsaved, flushed_at = {}, time.monotonic()
            yield tensors

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # SQLite gives its journal the same mode.
        os.close(os.open(self.path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600))
        with closing(sqlite3.connect(self.path, timeout=30)) as connection, connection:
            connection.executescript(_SCHEMA)
            yield connection

    @contextmanager
    def _handle_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self._is_enabled = False
            logger.warning("Tuning without the feature cache %s: %s", self.path, error)
