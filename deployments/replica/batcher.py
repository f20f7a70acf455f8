"""Batches the chunks of all of a replica's requests, for a language model or an encoder."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

from ray import serve

from compass.engine.planning.chunked_prefill import PrefillChunk
from compass.engine.planning.prefix_tree import Node, Tree
from compass.errors import CompassError
from deployments.replica.admission import AdmissionController, ChunkedRequest
from deployments.replica.deadline_queue import DeadlineQueue
from deployments.replica.metrics import ReplicaMetrics

_STALL_TIMEOUT_S = 60


class ChunkRunner(Protocol):
    """A chunk has a `token_count` and an `exit_layer`."""

    device: str
    batch_tokens: int
    layer_count: int

    def run_chunks(self, chunks: Sequence[Any]) -> Sequence[Any]:
        """Return an output or a `CompassError` for each chunk."""


def _build_dummy_prefill(token_count: int) -> PrefillChunk:
    return PrefillChunk.from_trees([Tree(Node([1] * token_count, is_output=True))])


@dataclass(eq=False)
class _BatchItem:
    chunk: Any
    deadline: float = 0.0
    model_s: float = 0.0


class Batcher:
    def __init__(
        self,
        runner: ChunkRunner,
        metrics: ReplicaMetrics,
        build_dummy_chunk: Callable[[int], Any] = _build_dummy_prefill,
    ) -> None:
        self._runner, self._metrics, self._build_dummy_chunk = runner, metrics, build_dummy_chunk
        budget = runner.batch_tokens
        self.admission, self._queue = AdmissionController(budget), DeadlineQueue(budget)
        # On a GPU one batch is planned while another runs. A CPU has no spare core for that.
        concurrency = 2 if runner.device == "cuda" else 1
        self._executor = ThreadPoolExecutor(concurrency, "model")
        self._submit_item = serve.batch(
            max_batch_size=budget,
            # Never over the budget: Serve's loop would defer the item, or die if it is cancelled.
            batch_size_fn=lambda items: min(budget, sum(item.chunk.token_count for item in items)),
            batch_wait_timeout_s=0,
            max_concurrent_batches=concurrency,
        )(self._run_batch)
        self._pending_count = 0
        self._progress_at = self._finished_at = time.monotonic()
        self._last_batch_failed = False

    async def run_request(self, request: ChunkedRequest, max_wait_s: float) -> float:
        """Run `request` to completion, and return the total duration of its batches."""
        model_s = 0.0
        with self.admission.admit_request(request, max_wait_s) as get_deadline:
            while request.next_chunk:
                item = _BatchItem(request.pop_chunk(), get_deadline())
                request.record_result(await self._run_item(item))
                model_s += item.model_s
        return model_s

    async def run_dummy_batch(self, token_count: int) -> None:
        """Measure throughput for admission control, and raise if the device is broken."""
        [result] = await self._run_batch([_BatchItem(self._build_dummy_chunk(token_count))])
        if isinstance(result, CompassError):
            raise result

    async def check_health(self) -> None:
        batch_s = self.admission.estimate_seconds(self._runner.batch_tokens)
        timeout_s, pending_count = _STALL_TIMEOUT_S + 20 * batch_s, self._pending_count
        if pending_count and time.monotonic() - self._progress_at > timeout_s:
            raise RuntimeError(f"No batch completed within {timeout_s=:.0f} with {pending_count=}.")
        if self._last_batch_failed:  # after a CUDA error, every later batch fails too
            await self.run_dummy_batch(8)

    async def _run_item(self, item: _BatchItem) -> Any:
        if not self._pending_count:
            self._progress_at = time.monotonic()
        self._pending_count += 1
        try:
            await self._queue.wait_for_admission(item, item.chunk.token_count, item.deadline)
            return await self._submit_item(item)
        finally:
            self._pending_count -= 1
            self._queue.release_items([item])

    async def _run_batch(self, items: list[_BatchItem]) -> Sequence[Any]:
        self._queue.release_items(items)
        chunks, started_at = [item.chunk for item in items], time.monotonic()
        results = await asyncio.wrap_future(self._executor.submit(self._runner.run_chunks, chunks))
        now = time.monotonic()
        duration_s = now - max(started_at, self._finished_at)
        self._progress_at = self._finished_at = now
        self._last_batch_failed = any(isinstance(result, CompassError) for result in results)
        for item in items:
            item.model_s = duration_s
        layer_count = self._runner.layer_count
        token_layers = sum(c.token_count * (c.exit_layer or layer_count) for c in chunks)
        self.admission.record_batch(token_layers / layer_count, duration_s)
        fill_fraction = sum(chunk.token_count for chunk in chunks) / self._runner.batch_tokens
        self._metrics.batches.add_entry((duration_s, min(1.0, fill_fraction)))
        return results
