"""Sends an ingress's observations to the learner, and keeps its routes and learned versions."""

import asyncio
import contextvars
import logging
from collections import deque
from contextlib import suppress
from typing import Any

from cachetools import LRUCache
from ray.serve.metrics import Counter, Gauge

from compass.errors import CompassError, NotFound, Unavailable
from compass.learning.messages import Observation, Routes
from compass.runtime.pipeline import Pipeline
from deployments import ray_internals
from deployments.learner.messages import LEARNER_DEPLOYMENT, SyncRequest, SyncResult
from deployments.registry.calls import ReplicaLost, wait_for_calls
from deployments.registry.model_registry import ModelRegistry

logger = logging.getLogger("ray.serve")

_SYNC_INTERVAL_S = 0.25
_CALL_TIMEOUT_S = 10.0
_PREFETCH_TIMEOUT_S = 1.0
_MAX_BUFFERED_BYTES = 32 * 2**20
_MAX_CALL_BYTES = 2**19  # serializing a call blocks the event loop
_MAX_OLD_PIPELINES = 4
_NO_ROUTES = Routes(None, {}, {}, {}, None)


class LearnerClient:
    """If the learner is down, the last routes stay in force and observations wait in a buffer."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self.routes, self.encoder_key = _NO_ROUTES, ""
        self.is_recording = False
        self.pipelines: dict[str, Pipeline] = {}
        """Those of the current versions, by name."""
        self._old_pipelines: LRUCache[str, Pipeline] = LRUCache(_MAX_OLD_PIPELINES)
        self._load_tasks: dict[str, asyncio.Task[Pipeline | CompassError]] = {}
        self._buffer: deque[tuple[Observation, int]] = deque()
        self._buffered_bytes = 0
        self._handles: dict[tuple[str, str], Any] = {}
        self._sync_lock = asyncio.Lock()
        self._up = Gauge("compass_learning_up", "0 if the learner is down or an operation fails.")
        self._dropped = Counter("compass_learning_dropped_records", "Records and audits lost.")
        self._sync_task = asyncio.create_task(self._repeat_sync(), context=contextvars.Context())

    @property
    def is_encoder_ready(self) -> bool:
        host = self._registry.encoders.start_host(self.encoder_key)
        return host is not None and host.status == "ready"

    @property
    def is_loading(self) -> bool:
        return bool(self._load_tasks)

    def add_observation(self, observation: Observation, size_bytes: int) -> None:
        if self._buffered_bytes > _MAX_BUFFERED_BYTES:
            return self.count_dropped(1)
        self._buffer.append((observation, size_bytes))
        self._buffered_bytes += size_bytes

    def count_dropped(self, count: int) -> None:
        if count:
            self._dropped.inc(count)

    def get_cached_pipeline(self, name: str) -> Pipeline | None:
        return self.pipelines.get(name) or self._old_pipelines.get(name)

    async def get_pipeline(self, name: str) -> Pipeline:
        """`name` must be in `routes.version_tenants`."""
        if pipeline := self.get_cached_pipeline(name):
            return pipeline
        if isinstance(result := await asyncio.shield(self._start_load(name)), CompassError):
            raise result
        return result

    async def call_learner(self, method: str, *args: Any) -> Any:
        if (entry := self._registry.learner) is None:
            raise NotFound("This server does not learn from its traffic. See docs/learning.md.")
        if entry.status == "ready":
            if (key := (entry.application, method)) not in self._handles:
                self._handles[key] = ray_internals.create_handle(LEARNER_DEPLOYMENT, *key)
            with suppress(ReplicaLost, TimeoutError):
                async with asyncio.timeout(_CALL_TIMEOUT_S):
                    call = ray_internals.start_call(self._handles[key], *args)
                    return (await wait_for_calls([call], asyncio.Future()))[0]
        raise Unavailable("The learner is not available. Try again later.")

    async def sync_routes(self) -> None:
        """Send the oldest observations. They stay buffered until the learner has them."""
        async with self._sync_lock:
            observations, size_bytes = [], 0
            for observation, size in self._buffer:
                if size_bytes > _MAX_CALL_BYTES:
                    break
                observations.append(observation)
                size_bytes += size
            host = self._registry.encoders.start_host(self.encoder_key)
            application = host.application if host and host.status == "ready" else None
            request = SyncRequest(observations, self.encoder_key, application)
            result: SyncResult = await self.call_learner("sync_routes", request)
            for _ in observations:
                self._buffered_bytes -= self._buffer.popleft()[1]
            self.count_dropped(0 if result.is_recording else len(observations))
            self.is_recording = result.is_recording
            self._up.set(int(result.is_healthy))
            # Otherwise each promotion would send a burst of requests to the teacher.
            names = result.routes.current_versions.values()
            if loads := [self._start_load(n) for n in names if not self.get_cached_pipeline(n)]:
                await asyncio.wait(loads, timeout=_PREFETCH_TIMEOUT_S)
            self._apply_routes(result.routes, result.encoder_key)

    async def _repeat_sync(self) -> None:
        while True:
            if not (self.is_recording and self._buffered_bytes > _MAX_CALL_BYTES):
                await asyncio.sleep(_SYNC_INTERVAL_S)
            if self._registry.learner is None:
                if self.encoder_key:  # its entry was removed
                    self._apply_routes(_NO_ROUTES, "")
                    self._buffer.clear()
                    self._buffered_bytes, self.is_recording = 0, False
                continue
            try:
                await self.sync_routes()
            except Exception as error:
                if self.is_recording:
                    logger.error("Learning has stopped: %s from the learner.", type(error).__name__)
                self.is_recording = False
                self._up.set(0)

    def _apply_routes(self, routes: Routes, encoder_key: str) -> None:
        """A withdrawn version stops at once. The teacher answers until its successor has loaded."""
        if encoder_key != self.encoder_key:
            self.pipelines.clear()
            self._old_pipelines.clear()
        self.routes, self.encoder_key = routes, encoder_key
        current_names = set(routes.current_versions.values())
        for name in self.pipelines.keys() - current_names:
            self._old_pipelines[name] = self.pipelines.pop(name)
        for name in self._old_pipelines.keys() - routes.version_tenants.keys():
            del self._old_pipelines[name]
        for name in current_names - self.pipelines.keys():
            if pipeline := self._old_pipelines.pop(name, None):
                self.pipelines[name] = pipeline
            else:
                self._start_load(name)

    def _start_load(self, name: str) -> asyncio.Task[Pipeline | CompassError]:
        if name not in self._load_tasks:
            self._load_tasks[name] = asyncio.create_task(self._load_pipeline(name))
        return self._load_tasks[name]

    async def _load_pipeline(self, name: str) -> Pipeline | CompassError:
        try:
            version = await self.call_learner("load_version", name)
            pipeline = await asyncio.to_thread(Pipeline.from_version, version)
        except CompassError as error:
            return error
        finally:
            del self._load_tasks[name]
        is_current = name in self.routes.current_versions.values()
        (self.pipelines if is_current else self._old_pipelines)[name] = pipeline
        return pipeline
