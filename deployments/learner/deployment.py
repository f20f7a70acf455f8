"""The Serve deployment that owns a learning directory. No decision request waits for it."""

import asyncio
import contextvars
import logging
import sqlite3
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from compass.errors import CompassError, NotFound, Unavailable
from compass.learning import jobs, recorder, retention, versions
from compass.learning.database import Database, lock_directory
from compass.learning.messages import Observation, Teacher
from compass.learning.questions import list_questions
from compass.learning.status import build_status
from compass.versions.spec import Source
from compass.versions.version import Version, find_version
from deployments.config import LearnerArgs
from deployments.encoder.build import compute_encoder_key
from deployments.learner.messages import SyncRequest, SyncResult
from deployments.learner.metrics import LearnerMetrics
from deployments.learner.workers import BackgroundEncoder, start_trainer
from deployments.ray_internals import fetch_init_args

logger = logging.getLogger("ray.serve")

_LOCK_TIMEOUT_S = 60  # a replica that is being replaced still holds the lock
_FEEDBACK_TIMEOUT_S = 2.0  # a request's observation may still be in an ingress's buffer
_POLL_INTERVAL_S = 0.25
_METRICS_INTERVAL_S = 2.0
_EXPIRY_INTERVAL_S = 60.0
_RETRY_DELAY_S = 5.0
_EMBEDDING_PAGE_ROWS = 1024


class Learner:
    """All of its state is in the database, which an operator's commands also change."""

    async def __init__(self, args: LearnerArgs, encoder: Source, _: object) -> None:  # type: ignore[misc]
        self._executor, self._source = ThreadPoolExecutor(1, "database"), encoder
        self._limits = retention.StoreLimits(
            args.max_bytes, args.max_age_days * retention.DAY_S, args.max_questions
        )
        self._encoder_key = compute_encoder_key(encoder, args.encoder_args)
        await self._run_in_thread(self._open_store, args)
        self._encoder = BackgroundEncoder(args.max_questions)
        self._trainer = start_trainer(args.training_niceness)
        self._failed_operations: set[str] = set()
        self._attempted_ids: set[int] = set()
        loops = {
            "train": (self._train_question, _POLL_INTERVAL_S),
            "publish": (lambda: self._run_in_thread(self._publish_versions), _POLL_INTERVAL_S),
            "expire": (lambda: self._run_in_thread(self._expire_data), _EXPIRY_INTERVAL_S),
            "measure": (
                lambda: self._run_in_thread(self._metrics.update_gauges),
                _METRICS_INTERVAL_S,
            ),
        }
        self._tasks = [
            asyncio.create_task(self._repeat_operation(name, *loop), context=contextvars.Context())
            for name, loop in loops.items()
        ]

    async def sync_routes(self, request: SyncRequest) -> SyncResult:
        """Store an ingress's observations, and return the routes that follow from them."""
        observations = request.observations
        if request.encoder_key == self._encoder_key:
            self._encoder.set_application(request.encoder_application)
        else:
            observations = [observation._replace(embedding=None) for observation in observations]
        if observations:
            with self._track_failure("record"):
                await self._run_in_thread(self._record_observations, observations)
        routes = await self._run_in_thread(
            versions.build_routes, self._database, self._limits.max_questions
        )
        self._encoder.is_throttled, failed = bool(routes.current_versions), self._failed_operations
        return SyncResult(routes, self._encoder_key, "record" not in failed, not failed)

    async def record_feedback(
        self, tenant: str, request_id: str, state_index: int, labels: dict[str, Any]
    ) -> CompassError | None:
        deadline = time.monotonic() + _FEEDBACK_TIMEOUT_S
        arguments = self._database, tenant, request_id, state_index, labels
        while True:
            error = await self._call_store(recorder.record_feedback, *arguments)
            if not isinstance(error, NotFound) or time.monotonic() > deadline:
                return error
            await asyncio.sleep(_POLL_INTERVAL_S / 2)

    async def get_status(self, tenant: str) -> str | CompassError:
        """Return JSON, so that the ingress does not import the policy."""
        return await self._call_store(
            lambda: build_status(self._database, tenant).model_dump_json()
        )

    async def load_version(self, name: str) -> Version | CompassError:
        """`name` must be in the routes."""
        directory = versions.get_version_directory(self._database, name)
        try:
            version = await asyncio.to_thread(Version.from_directory, directory)
        except CompassError as error:
            logger.error("%s", error)
            return Unavailable(f"{name} cannot be read. See the server's log.")
        if version.spec.encoder != self._source:
            return Unavailable(f"{name} needs an encoder that this server no longer runs.")
        return version

    def _open_store(self, args: LearnerArgs) -> None:
        directory = Path(args.directory).expanduser()
        self._lock = lock_directory(directory, _LOCK_TIMEOUT_S)
        database = self._database = Database(directory, creates_schema=True)
        recorder.configure_store(database, args.error_budget, self._source.model_dump_json())
        self._metrics = LearnerMetrics(database)
        self._embedded_id = database.get_last_example_id()

    def _record_observations(self, observations: list[Observation]) -> None:
        database, limits = self._database, self._limits
        retention.enforce_size(database, limits)
        database.limit_size(limits.max_database_bytes)
        counts = recorder.record_observations(database, observations, limits.max_questions)
        self._metrics.record_counts(counts)

    def _publish_versions(self) -> None:
        max_bytes = self._limits.max_version_bytes
        versions.publish_versions(self._database, self._source, _load_teacher, max_bytes)

    def _expire_data(self) -> None:
        retention.enforce_age(self._database, self._limits)
        retention.enforce_size(self._database, self._limits)

    async def _embed_examples(self) -> None:
        """Embed ahead of the next fit, which would otherwise start with a burst."""
        texts, last_id = await self._run_in_thread(
            jobs.list_unembedded, self._database, self._embedded_id, _EMBEDDING_PAGE_ROWS
        )
        self._embedded_id = last_id
        await self._store_embeddings(texts)
        for record in await self._run_in_thread(list_questions, self._database) if texts else ():
            if not self._encoder.has_options(record.key):
                question = await self._run_in_thread(record.load_question)
                await self._encoder.embed_options(record.key, question)

    async def _store_embeddings(self, texts: dict[int, str]) -> None:
        if texts:
            embeddings = await self._encoder.embed_texts(list(texts.values()))
            by_request = dict(zip(texts, embeddings, strict=True))
            await self._run_in_thread(jobs.store_embeddings, self._database, by_request)

    async def _train_question(self) -> None:
        run = self._run_in_thread
        if not self._encoder.is_ready:
            return
        if (due := await run(self._find_due_question)) is None:
            return await self._embed_examples()
        self._attempted_ids.add(due.record.id)
        while texts := await run(jobs.list_missing_embeddings, due, _EMBEDDING_PAGE_ROWS):
            await self._store_embeddings(texts)
        option_embeddings = await self._encoder.embed_options(due.record.key, due.question)
        if job := await run(jobs.load_job, due):
            result = await self._trainer.run_job.remote(job, option_embeddings)
            await run(jobs.commit_result, due, result)
            await run(self._publish_versions)

    def _find_due_question(self) -> jobs.DueQuestion | None:
        """Take turns, so that a question whose fit keeps failing does not block the others."""
        due = jobs.find_due_question(self._database, self._attempted_ids)
        if due is None and self._attempted_ids:
            self._attempted_ids.clear()
            return self._find_due_question()
        return due

    async def _repeat_operation(
        self, name: str, operation: Callable[[], Awaitable[None]], interval_s: float
    ) -> None:
        while True:
            with self._track_failure(name):
                await operation()
            await asyncio.sleep(_RETRY_DELAY_S if name in self._failed_operations else interval_s)

    @contextmanager
    def _track_failure(self, operation: str) -> Iterator[None]:
        """Count and suppress an error. Only the first of a series is logged."""
        try:
            yield
        except Exception as error:
            self._metrics.record_failure(operation)
            if operation not in self._failed_operations:
                logger.error("The learner cannot %s: %s", operation, _describe_error(error))
            self._failed_operations.add(operation)
        else:
            self._failed_operations.discard(operation)

    async def _call_store[T](self, function: Callable[..., T], *args: Any) -> T | CompassError:
        try:
            return await self._run_in_thread(function, *args)
        except CompassError as error:
            return error
        except sqlite3.Error as error:
            return Unavailable(f"The learner's database failed: {error}.")

    async def _run_in_thread[T](self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *args)


def _load_teacher(teacher: Teacher) -> Version:
    version = find_version(fetch_init_args(teacher.name)[0])
    if version.digest != teacher.revision:
        raise Unavailable(f"The entry {teacher.name} has changed since its heads were certified.")
    if version.spec.revision or version.spec.digest:
        return version
    from compass.versions.hub import pin_source

    return Version(pin_source(version.spec), version.files)


def _describe_error(error: Exception) -> str:
    """The message of an unexpected error could quote a state, so only its stack is given."""
    if isinstance(error, CompassError | sqlite3.Error | OSError):
        return f"{type(error).__name__}: {error}"
    return f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}"
