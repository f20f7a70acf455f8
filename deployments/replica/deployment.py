"""The Serve deployment of one version. It also serves head-only versions with the same weights."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from cachetools import LRUCache
from ray import serve

from compass.contract.request import format_content
from compass.errors import CompassError, Unavailable
from compass.versions.version import Version, find_version
from deployments.config import VersionArgs
from deployments.messages import (
    RuntimeInfo,
    ScoreRequest,
    ShardResult,
    Timing,
    VersionId,
    count_chars,
)
from deployments.ray_internals import fetch_init_args
from deployments.replica.metrics import ReplicaMetrics
from deployments.replica.startup import limit_openmp_threads, load_in_thread, prepare_process

if TYPE_CHECKING:
    from compass.runtime.model import Model

_WARMUP_TOKENS = 128
_MAX_HEAD_ONLY_MODELS = 1024  # an evicted one is fetched again
_MAX_INLINE_CHARS = 8000  # up to here, tokenizing takes about as long as a switch to a thread


class Replica:
    async def __init__(self, version: Version | str, args: VersionArgs, on_gpu: bool) -> None:  # type: ignore[misc]
        # Torch is imported here, because the builder imports this module too.
        from compass.runtime.model import Model
        from deployments.replica.batcher import Batcher

        device = prepare_process(args.threads, args.max_replica_count, on_gpu)
        settings = args.settings.model_copy(update={"device": device})
        self._model = await load_in_thread(lambda: Model(find_version(version), settings))
        self._head_only_models: LRUCache[VersionId, Model] = LRUCache(_MAX_HEAD_ONLY_MODELS)
        self._metrics = ReplicaMetrics(self._model.name)
        self._batcher = Batcher(self._model.runner, self._metrics)
        self._tokenizer_pool = ThreadPoolExecutor(4, "tokenize")
        self._replica_id = serve.get_replica_context().replica_id.unique_id
        await self._batcher.run_dummy_batch(min(_WARMUP_TOKENS, self._model.context_tokens))
        limit_openmp_threads()

    async def trigger_scale_up(self) -> None:
        """A no-op. While a call to it is queued, Serve's autoscaler starts a replica."""

    async def check_health(self) -> None:
        await self._batcher.check_health()

    async def load_version(self, head_only_id: VersionId | None) -> RuntimeInfo | CompassError:
        """Load `head_only_id` if it is given, and describe this replica's runtime."""
        try:
            runner = (await self._get_model(head_only_id)).runner
        except CompassError as error:
            return error
        dtype_name = str(runner.dtype).removeprefix("torch.")
        return RuntimeInfo(runner.device, dtype_name, runner.engine.name)

    async def check_state_length(self, message: ScoreRequest) -> CompassError | None:
        try:
            self._batcher.admission.check_wait(1, message.max_wait_s)
            check = (await self._get_model(message.head_only_id)).check_state_length
            future = self._tokenizer_pool.submit(check, message.request, message.limits)
            await asyncio.wrap_future(future)
        except CompassError as error:
            return error
        return None

    async def score_shard(self, message: ScoreRequest) -> ShardResult | CompassError:
        started_at, request = time.monotonic(), message.request
        try:
            self._batcher.admission.check_wait(1, message.max_wait_s)  # before tokenizing
            model = await self._get_model(message.head_only_id)
            args = request, message.limits, message.tenant, message.shard
            prepare = partial(model.prepare_request, *args, similarities=message.similarities)
            question_chars = count_chars(request.questions.values())
            if len(format_content(request.state)) + question_chars <= _MAX_INLINE_CHARS:
                state = prepare()
            else:
                state = await asyncio.wrap_future(self._tokenizer_pool.submit(prepare))
            model_s = await self._batcher.run_request(state, message.max_wait_s)
            queue_s = max(0.0, time.monotonic() - started_at - model_s)
            token_counts = state.computed_tokens, state.cached_tokens
            self._metrics.requests.add_entry((model.name, queue_s, *token_counts))
            timing = Timing(queue_s, model_s, self._replica_id)
            return ShardResult(state.compute_scores(), state.input_tokens, timing)
        except CompassError as error:
            return error

    async def _get_model(self, head_only_id: VersionId | None) -> Model:
        if head_only_id is None:
            return self._model
        if head_only_id not in self._head_only_models:
            model = await asyncio.to_thread(self._load_head_only_model, head_only_id.name)
            if model.version.digest != head_only_id.digest:  # its entry has just changed
                return model
            self._head_only_models[head_only_id] = model
        return self._head_only_models[head_only_id]

    def _load_head_only_model(self, name: str) -> Model:
        from compass.runtime.model import Model

        try:
            version, *_ = fetch_init_args(name)
        except KeyError:
            raise Unavailable(f"{name} has been removed.") from None
        return Model(find_version(version), runner=self._model.runner)
