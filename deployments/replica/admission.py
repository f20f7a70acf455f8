"""Admission control for a replica, and the deadline of each prefill chunk."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from compass.errors import Overloaded

_EMA_DECAY = 0.9  # of the measured throughput
_DEADLINE_FACTOR = 2.0  # deadlines are this many times further apart than chunks take to run
_MAX_PINNED_CHUNKS = 48  # with the default `batch_tokens` on a GPU, about 6 GB for Qwen3.5-4B


class ChunkedRequest(Protocol):
    """Until `next_chunk` is None: call `pop_chunk`, run the chunk, and call `record_result`."""

    @property
    def remaining_tokens(self) -> float: ...

    @property
    def next_chunk(self) -> Any: ...

    def pop_chunk(self) -> Any: ...

    def record_result(self, result: Any) -> None: ...


class AdmissionController:
    """A request's first chunk is due on arrival, and the rest at half the measured throughput.

    Chunks run earliest deadline first. So a short request does not wait for all of a long one,
    and short requests cannot slow a long one below half speed.
    """

    def __init__(self, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._pending: dict[ChunkedRequest, Callable[[], float]] = {}
        self._ema_tokens = self._ema_seconds = 0.0
        self._pinned_tokens = 0

    def record_batch(self, token_count: float, duration_s: float) -> None:
        self._ema_tokens = _EMA_DECAY * self._ema_tokens + token_count
        self._ema_seconds = _EMA_DECAY * self._ema_seconds + duration_s

    def estimate_seconds(self, token_count: float) -> float:
        return token_count * self._ema_seconds / self._ema_tokens if self._ema_tokens else 0.0

    def check_wait(self, token_count: float, max_wait_s: float) -> None:
        """Each pending request runs as many chunks as this one, plus those that are overdue."""
        chunk_count, now = math.ceil(token_count / self._chunk_tokens), time.monotonic()
        run_s = self.estimate_seconds(chunk_count * self._chunk_tokens)
        wait_s = 0.0
        for request, get_deadline in self._pending.items():
            overdue_s = max(0, now - get_deadline()) / _DEADLINE_FACTOR
            wait_s += min(self.estimate_seconds(request.remaining_tokens), run_s + overdue_s)
        if wait_s > max_wait_s:
            message = f"The estimated wait of {wait_s:.1f} s exceeds max_wait_s={max_wait_s:g}."
            raise Overloaded(message, retry_after_s=wait_s - max_wait_s)

    @contextmanager
    def admit_request(
        self, request: ChunkedRequest, max_wait_s: float
    ) -> Iterator[Callable[[], float]]:
        """Yield a function that returns the deadline of `request`'s next chunk."""
        token_count, admitted_at = request.remaining_tokens, time.monotonic()
        self.check_wait(token_count, max_wait_s)
        # Between its chunks a request pins its prefix in memory, whatever the cache's capacity.
        pinned = round(token_count) if token_count > self._chunk_tokens else 0
        limit = _MAX_PINNED_CHUNKS * self._chunk_tokens
        if pinned and self._pinned_tokens and self._pinned_tokens + pinned > limit:
            raise Overloaded(f"Long requests hold {self._pinned_tokens} tokens of at most {limit}.")

        def get_deadline() -> float:
            completed_tokens = token_count - request.remaining_tokens
            return admitted_at + _DEADLINE_FACTOR * self.estimate_seconds(completed_tokens)

        self._pending[request] = get_deadline
        self._pinned_tokens += pinned
        try:
            yield get_deadline
        finally:
            del self._pending[request]
            self._pinned_tokens -= pinned
