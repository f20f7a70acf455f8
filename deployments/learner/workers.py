"""The learner's background work, throttled so that requests keep their latency."""

import asyncio
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
from cachetools import LRUCache
from threadpoolctl import threadpool_limits

from compass.contract.request import Question
from compass.encoders.messages import EncoderRequest, group_requests
from compass.encoders.texts import format_option
from compass.errors import CompassError
from compass.learning.trainer import TrainingJob, TrainingResult, run_training_job
from deployments import ray_internals
from deployments.encoder.build import ENCODER_DEPLOYMENT
from deployments.registry.calls import wait_for_calls

_MAX_CALL_CHARS = 2000
_MAX_THROTTLED_CALL_CHARS = 200  # a request may queue behind one call
_MAX_TOKENS = 2**20  # the ingress bounds what it records
_MAX_WAIT_S = 30.0
_CALL_TIMEOUT_S = 120.0


class Trainer:
    """A separate process: a thread with low priority would hold the learner's GIL while starved."""

    def __init__(self, niceness: int) -> None:
        os.nice(niceness)
        threadpool_limits(1)

    def run_job(self, job: TrainingJob, option_embeddings: np.ndarray) -> TrainingResult:
        return run_training_job(job, option_embeddings)


def start_trainer(niceness: int) -> Any:
    """Return a handle to a `Trainer` actor, which exits with this process."""
    return ray.remote(num_cpus=0, max_restarts=-1)(Trainer).remote(niceness)


class BackgroundEncoder:
    """Embeds texts on the encoder's replicas."""

    def __init__(self, max_questions: int) -> None:
        self._application: str | None = None
        self._handle: Any = None
        self.is_throttled = True
        """While heads are in service, calls are small and take at most half of the time."""
        self._option_embeddings: LRUCache[str, np.ndarray] = LRUCache(max_questions)

    @property
    def is_ready(self) -> bool:
        return self._application is not None

    def set_application(self, application: str | None) -> None:
        if application and application != self._application:
            method = "embed_requests"
            self._handle = ray_internals.create_handle(ENCODER_DEPLOYMENT, application, method)
        self._application = application

    async def embed_texts(self, texts: Sequence[str], tenant: str = "") -> list[np.ndarray]:
        embeddings = []
        requests = (EncoderRequest(text, {}, _MAX_TOKENS, _MAX_TOKENS, tenant) for text in texts)
        max_chars = _MAX_THROTTLED_CALL_CHARS if self.is_throttled else _MAX_CALL_CHARS
        for group in group_requests(requests, max_chars):
            started_at = time.monotonic()
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                call = ray_internals.start_call(self._handle, group, _MAX_WAIT_S)
                [(results, timing)] = await wait_for_calls([call], asyncio.Future())
            for result in results:
                if isinstance(result, CompassError):
                    raise result
                embeddings.append(result.embedding)
            if self.is_throttled:
                await asyncio.sleep(started_at + 2 * timing.model_s - time.monotonic())
        return embeddings

    def has_options(self, key: str) -> bool:
        return key in self._option_embeddings

    async def embed_options(self, key: str, question: Question) -> np.ndarray:
        """Return [options, size]. `key` is the question's wording key."""
        if key not in self._option_embeddings:
            texts = list(map(format_option, question.options))
            self._option_embeddings[key] = np.stack(await self.embed_texts(texts))
        return self._option_embeddings[key]
