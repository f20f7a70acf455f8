"""The Serve deployment that handles HTTP requests."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from compass.contract.limits import Limits
from compass.contract.request import LATEST
from compass.contract.request import Request as StateRequest
from compass.contract.wire import FORMATS, WireFormat
from compass.contract.wire.batch import BATCH_PATH, Batch, StateResult
from compass.contract.wire.openai import serialize_model_list
from compass.errors import CompassError, Unavailable, UsageError
from deployments.config import IngressConfig
from deployments.ingress.app import (
    FEEDBACK_PATH,
    LEARNING_PATH,
    MODELS_PATH,
    HttpApp,
    RequestContext,
    build_error_headers,
    convert_exception,
)
from deployments.ingress.auth import ApiKeys, Tenant
from deployments.ingress.batch_scheduler import BatchScheduler
from deployments.ingress.body_reader import BodyReader, Reserve
from deployments.ingress.dispatch import DecisionResult
from deployments.ingress.learning.api import list_learned_models, parse_feedback
from deployments.ingress.learning.router import LearningRouter
from deployments.ingress.metrics import IngressMetrics
from deployments.ingress.origins import check_origin
from deployments.ingress.rate_limiter import RateLimiter
from deployments.ingress.static import build_static_routes
from deployments.messages import ScoreRequest
from deployments.ray_internals import fetch_serve_details
from deployments.registry.listing import list_models
from deployments.registry.model_registry import ModelRegistry
from deployments.registry.status import DeployedVersion, Status

logger = logging.getLogger("ray.serve")

_PROBE_PATHS = ("/healthz", "/readyz")
_UNCONFIGURED = IngressConfig(aliases={LATEST: "none"})
# A drain accepts new requests until it is idle for `_DRAIN_IDLE_S`, or for `_DRAIN_GRACE_S` in all.
_DRAIN_IDLE_S = 1.0
_DRAIN_GRACE_S = 5.0
_POLL_INTERVAL_S = 0.1


@serve.ingress()
class Ingress:
    async def __init__(self) -> None:  # type: ignore[misc]
        details = await asyncio.to_thread(fetch_serve_details)
        self._keys, self._rate_limiter = ApiKeys(details["http_options"]["host"]), RateLimiter()
        self._metrics, self._body_reader = IngressMetrics(), BodyReader()
        self._registry = ModelRegistry(details)
        self._router = LearningRouter(self._registry)
        self._config = _UNCONFIGURED
        self._in_flight_count = 0
        self._is_draining = False
        handlers = {path: partial(self._handle_decision, wire) for path, wire in FORMATS.items()}
        handlers[BATCH_PATH] = partial(self._handle_batch)
        routes = [
            Route(MODELS_PATH, self._handle_models),
            Route(FEEDBACK_PATH, self._handle_feedback, methods=["POST"]),
            Route(LEARNING_PATH, self._handle_learning),
            *(Route(path, self._handle_probe) for path in _PROBE_PATHS),
            *build_static_routes(),
        ]
        self._app = HttpApp(handlers, routes, self._check_origin, self._record_requests)

    async def __serve_build_asgi_app__(self) -> HttpApp:
        return self._app

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        try:
            self._config = IngressConfig.model_validate(user_config)
        except ValueError as error:
            if self._config is _UNCONFIGURED:
                raise
            # Raising would make Serve stop this replica, and so the whole server.
            logger.error("Invalid user_config; the ingress keeps its settings: %s", error)
        self._rate_limiter.configure_rates(self._config.rates, self._config.rates_by_name)
        self._app.allow_origins(self._config.allowed_origins)
        self._registry.configure_aliases(self._config.aliases)

    async def check_health(self) -> None:
        """Serve calls this every few seconds, which is when a changed key file takes effect."""
        if self._config is _UNCONFIGURED:
            raise UsageError("The ingress requires a user_config with aliases.")
        try:
            self._keys.reload_keys()
        except OSError as error:
            logger.error("Cannot read a key file; its API keys are unchanged: %s", error)

    async def drain_requests(self) -> None:
        """Fail `/readyz`, serve through a grace period, then finish the requests in flight.

        A request is in flight once its whole body is read, so a stalled upload delays nothing.
        """
        self._is_draining, deadline = True, time.monotonic() + _DRAIN_GRACE_S
        while time.monotonic() < min(self._body_reader.last_byte_at + _DRAIN_IDLE_S, deadline):
            await asyncio.sleep(_POLL_INTERVAL_S)
        self._body_reader.close()
        while self._in_flight_count:
            await asyncio.sleep(_POLL_INTERVAL_S)
        await self._router.flush_records(_DRAIN_GRACE_S)

    async def get_learning_status(self) -> tuple[Status, str]:
        return self._router.get_status()

    async def get_latest(self) -> DeployedVersion | None:
        return self._registry.get_version(LATEST)

    async def _handle_decision(self, wire: type[WireFormat], request: Request) -> Response:
        context, config = request.scope["context"], self._config
        async with self._receive_request(request, config, wire.parse_request) as (parsed, _):
            await self._resolve_model(context, parsed.request.model)
            message = ScoreRequest(
                parsed.request, config.limits, context.tenant.id, config.max_wait_s
            )
            result = context.result = await self._decide_state(context, message)
        content = parsed.serialize_response(result.response)
        return Response(content, headers=result.headers, media_type="application/json")

    async def _handle_batch(self, request: Request) -> Response:
        context, config = request.scope["context"], self._config

        async def decide_state(state_request: StateRequest, max_wait_s: float) -> DecisionResult:
            message = ScoreRequest(state_request, config.limits, context.tenant.id, max_wait_s)
            try:
                return await self._decide_state(context, message, indices[id(state_request)])
            except Exception as error:
                raise convert_exception(error, request.scope) from None

        async with self._receive_request(request, config, Batch.parse_request) as (batch, reserve):
            reserve(batch.size_bytes)
            await self._resolve_model(context, batch.wire.request.model)
            indices = {id(state_request): i for i, state_request in enumerate(batch.requests)}
            admit_state = partial(self._rate_limiter.admit_request, context.tenant)
            scheduler = BatchScheduler(batch.requests, admit_state, decide_state, config.max_wait_s)
            context.batch_outcomes = await scheduler.run_states(config.limits.deadline_s)
        results = [
            StateResult(outcome, build_error_headers(outcome))
            if isinstance(outcome, CompassError)
            else StateResult(outcome.response, outcome.headers)
            for outcome in context.batch_outcomes
        ]
        return Response(batch.serialize_response(results), media_type="application/json")

    @asynccontextmanager
    async def _receive_request[T](
        self, request: Request, config: IngressConfig, parse: Callable[[bytes, Limits], T]
    ) -> AsyncIterator[tuple[T, Reserve]]:
        """Admit, read and parse `request`, which is in flight until the block exits."""
        tenant = request.scope["context"].tenant = self._authenticate_tenant(request)
        self._rate_limiter.admit_request(tenant)
        reader = self._body_reader
        with reader.open_reservation(config.max_bytes_in_flight) as reserve:
            body = await reader.read_body(request, config.limits, reserve)
            self._in_flight_count += 1
            try:
                encoding = request.headers.get("content-encoding", "")
                parsed = await reader.parse_body(parse, body, encoding, config.limits, reserve)
                del body  # only the parsed request stays in memory while the model runs
                yield parsed, reserve
            finally:
                self._in_flight_count -= 1

    async def _resolve_model(self, context: RequestContext, model: str) -> None:
        context.model = await self._router.resolve_name(model, context.tenant.id) or context.model

    async def _decide_state(
        self, context: RequestContext, message: ScoreRequest, state_index: int = 0
    ) -> DecisionResult:
        """Answer a single request, or one state of a batch."""
        result = await self._router.decide_state(context, state_index, message)
        context.model = result.response.model
        self._rate_limiter.record_tokens(context.tenant, result.response.usage.input_tokens)
        return result

    async def _handle_models(self, request: Request) -> Response:
        tenant = self._authenticate_tenant(request)
        listing = list_models(self._registry, self._config)
        listing.models += list_learned_models(self._router.client, tenant.id, self._config.limits)
        return JSONResponse(serialize_model_list(listing))

    async def _handle_feedback(self, request: Request) -> Response:
        """The response is sent only once the labels are on disk."""
        async with self._receive_request(request, self._config, parse_feedback) as (feedback, _):
            tenant, labels = request.scope["context"].tenant, feedback.labels
            await self._router.client.call_learner(
                "record_feedback", tenant.id, feedback.request_id, feedback.index, labels
            )
        return JSONResponse({"request_id": feedback.request_id, "recorded": list(labels)})

    async def _handle_learning(self, request: Request) -> Response:
        tenant = self._authenticate_tenant(request)
        content = await self._router.client.call_learner("get_status", tenant.id)
        return Response(content, media_type="application/json")

    async def _handle_probe(self, request: Request) -> Response:
        """`/healthz` fails if latest has failed, and `/readyz` unless latest can answer now."""
        latest = await self.get_latest()
        status = "draining" if self._is_draining else latest.status if latest else "loading"
        if status == "failed" or (status != "ready" and request.scope["path"] == "/readyz"):
            raise Unavailable(f"{LATEST}: {status}. See {MODELS_PATH} for details.")
        return JSONResponse({"status": status})

    def _check_origin(self, request: Request) -> None:
        """Probes are exempt: a load balancer sends any host, and their responses are public."""
        if not self._keys.is_required and request.scope["path"] not in _PROBE_PATHS:
            headers = request.headers
            check_origin(headers.get("host", ""), headers.get("origin"), self._config)

    def _authenticate_tenant(self, request: Request) -> Tenant:
        return self._keys.authenticate_tenant(request.headers.get("authorization", ""))

    def _record_requests(self, contexts: list[RequestContext]) -> None:
        self._metrics.record_requests(contexts)
        lines = []
        for context in contexts:
            if context.has_server_error:
                logger.info(context.format_log_line())  # failures also go to the terminal
            else:
                lines.append(context.format_log_line())
        if lines:
            logger.info("\n".join(["Requests:", *lines]), extra={"log_to_stderr": False})
