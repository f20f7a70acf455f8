"""Helpers for exporting metrics through Ray, which prefixes each name with `ray_`."""

import asyncio
import collections
import contextvars
from collections.abc import Callable
from typing import Any

TIME_BINS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120]
UNIT_BINS = [step / 10 for step in range(1, 11)]
TAGS = ("model",)
_FLUSH_DELAY_S = 0.05

CounterTotals = collections.Counter[tuple[Any, ...]]
"""Each key is a Ray counter, followed by the values of its tags."""


def increment_counters(totals: CounterTotals, tag_keys: tuple[str, ...] = TAGS) -> None:
    for (counter, *tags), total in totals.items():
        if total:
            counter.inc(total, dict(zip((*tag_keys, "status"), tags, strict=False)))


class BufferedRecorder[T]:
    """Passes entries to `record` in batches, which keeps its cost off the request path."""

    def __init__(self, record: Callable[[list[T]], None]) -> None:
        self._record = record
        self._entries: list[T] = []

    def add_entry(self, entry: T) -> None:
        if not self._entries:
            # In a request's context, Serve would label the whole batch with that request's id.
            loop = asyncio.get_running_loop()
            loop.call_later(_FLUSH_DELAY_S, self._flush_entries, context=contextvars.Context())
        self._entries.append(entry)

    def _flush_entries(self) -> None:
        entries, self._entries = self._entries, []
        self._record(entries)
