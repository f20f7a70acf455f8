"""The Serve deployment of one sentence encoder. It holds no head, so it serves any version."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from ray import serve

from compass.encoders.messages import EncoderRequest
from compass.encoders.windows import Window, count_tokens, split_batches
from compass.errors import CompassError, ModelError
from compass.versions.spec import Source
from deployments.config import EncoderArgs
from deployments.messages import EmbedResult, Timing
from deployments.replica.metrics import ReplicaMetrics
from deployments.replica.startup import limit_openmp_threads, load_in_thread, prepare_process

_MAX_INLINE_CHARS = 1000  # longer texts are tokenized off the event loop


class _WindowChunk(NamedTuple):
    windows: Sequence[Window]
    token_count: int
    exit_layer: None = None


class _WindowSchedule:
    """The progress of one call's windows through the batcher, one chunk at a time."""

    def __init__(self, windows: Sequence[Window], batch_tokens: int) -> None:
        batches = split_batches(windows, batch_tokens) if windows else ()
        self._chunks = deque(_WindowChunk(batch, count_tokens(batch)) for batch in batches)
        self.remaining_tokens: float = sum(chunk.token_count for chunk in self._chunks)
        self.embeddings: list[np.ndarray] = []

    @property
    def next_chunk(self) -> _WindowChunk | None:
        return self._chunks[0] if self._chunks else None

    def pop_chunk(self) -> _WindowChunk:
        return self._chunks[0]

    def record_result(self, result: np.ndarray | CompassError) -> None:
        if isinstance(result, CompassError):
            raise result
        self.remaining_tokens -= self._chunks.popleft().token_count
        self.embeddings.append(result)


class EncoderReplica:
    layer_count = 1  # for the batcher: no chunk exits early

    async def __init__(self, source: Source, args: EncoderArgs) -> None:  # type: ignore[misc]
        # Torch is imported here, because the builder imports this module too.
        from compass.encoders.encoder import Encoder
        from compass.encoders.jobs import EncoderRunner
        from deployments.replica.batcher import Batcher

        self.device = prepare_process(args.threads, args.max_replicas, on_gpu=args.gpus > 0)
        self._encoder = await load_in_thread(lambda: Encoder(source, self.device))
        self._runner, self.batch_tokens = EncoderRunner(self._encoder), self._encoder.batch_tokens
        self._metrics = ReplicaMetrics(source.checkpoint.rpartition("/")[2])
        self._batcher = Batcher(self, self._metrics, self._build_dummy_chunk)
        self._replica_id = serve.get_replica_context().replica_id.unique_id
        await self._batcher.run_dummy_batch(self.batch_tokens // 4)
        limit_openmp_threads()

    def reconfigure(self, user_config: object) -> None:
        """The `user_config` only publishes this deployment's key."""

    async def trigger_scale_up(self) -> None:
        """A no-op. While a call to it is queued, Serve's autoscaler starts a replica."""

    async def check_health(self) -> None:
        await self._batcher.check_health()

    async def embed_requests(
        self, requests: list[EncoderRequest], max_wait_s: float
    ) -> EmbedResult | CompassError:
        started_at = time.monotonic()
        try:
            self._batcher.admission.check_wait(1, max_wait_s)  # before tokenizing
            if len(requests) == 1 and requests[0].char_count <= _MAX_INLINE_CHARS:
                job = self._runner.prepare_job(requests)
            else:
                job = await asyncio.to_thread(self._runner.prepare_job, requests)
            schedule = _WindowSchedule(job.windows, self.batch_tokens)
            model_s = await self._batcher.run_request(schedule, max_wait_s)
        except CompassError as error:
            return error
        results = self._runner.finish_job(job, np.concatenate(schedule.embeddings or [np.empty(0)]))
        queue_s = max(0.0, time.monotonic() - started_at - model_s)
        return EmbedResult(results, Timing(queue_s, model_s, self._replica_id))

    def run_chunks(self, chunks: Sequence[_WindowChunk]) -> Sequence[np.ndarray | CompassError]:
        try:
            embeddings = self._encoder.embed_windows([w for c in chunks for w in c.windows])
        except RuntimeError as error:  # such as a GPU that is out of memory
            return [ModelError(f"The encoder failed ({type(error).__name__}).")] * len(chunks)
        return np.split(embeddings, list(accumulate(len(c.windows) for c in chunks[:-1])))

    def _build_dummy_chunk(self, token_count: int) -> _WindowChunk:
        windows = self._encoder.splitter.split_text("a " * token_count)
        return _WindowChunk(windows, count_tokens(windows))
