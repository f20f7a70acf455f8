"""The ASGI application: request ids, CORS, routing and error responses."""

import logging
import math
import reprlib
import secrets
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from compass.contract.response import ANSWER_FLAG_HEADERS, FALLBACK_TOKENS_HEADER
from compass.contract.wire import FORMATS, SystemOne
from compass.contract.wire.batch import BATCH_PATH
from compass.errors import CompassError, MethodNotAllowed, NotFound, Overloaded, UsageError
from deployments.ingress.auth import Tenant
from deployments.ingress.batch_scheduler import StateOutcome
from deployments.ingress.dispatch import DecisionResult
from deployments.metrics import BufferedRecorder

logger = logging.getLogger("ray.serve")

MODELS_PATH = "/v1/models"
FEEDBACK_PATH = "/v1/feedback"
LEARNING_PATH = "/v1/learning"
_API_PATHS = {*FORMATS, BATCH_PATH, MODELS_PATH, FEEDBACK_PATH, LEARNING_PATH}
_MAX_LOGGED_ID_CHARS = 200
_CORS_EXPOSED_HEADERS = (
    "retry-after",
    "server-timing",
    "x-compass-near-match",
    *ANSWER_FLAG_HEADERS.values(),
    FALLBACK_TOKENS_HEADER,
    "x-compass-replicas",
    "x-compass-tuned",
    "x-request-id",
    "x-typesafe-request-id",
)


@dataclass(slots=True)
class RequestContext:
    """The data that the log and the metrics record for one request, at `scope["context"]`."""

    path: str
    client_request_id: str = ""
    """The `x-request-id` that the client sent, or else the one that Serve generated."""
    request_id: str = field(default_factory=lambda: f"req_{secrets.token_hex(16)}")
    started_at: float = field(default_factory=time.monotonic)
    tenant: Tenant = field(default=Tenant(), repr=False)
    model: str = "none"
    result: DecisionResult | None = None
    batch_outcomes: Sequence[StateOutcome] = ()
    """In place of `result`, that of each state of a batch request whose status is 200."""
    status: int = 0
    duration_s: float = 0.0

    def format_log_line(self) -> str:
        start_time = datetime.now() - timedelta(seconds=time.monotonic() - self.started_at)
        counts = ""
        if outcomes := self.batch_outcomes:
            failed_count = sum(isinstance(outcome, CompassError) for outcome in outcomes)
            counts = f" states={len(outcomes)} failed={failed_count}"
        return (
            f"{start_time.isoformat(' ', 'milliseconds')} {self.request_id} {self.model} "
            f"{self.status} {1000 * self.duration_s:.1f}ms "
            f"{self.client_request_id[:_MAX_LOGGED_ID_CHARS]!a}{counts}"
        )

    @property
    def has_server_error(self) -> bool:
        """Whether the request, or one of its states, got a 5xx other than an overload."""
        errors = (outcome for outcome in self.batch_outcomes if isinstance(outcome, CompassError))
        statuses = self.status, *(error.status for error in errors)
        return any(status >= 500 and status != Overloaded.status for status in statuses)


class HttpApp:
    """`decision_handlers` handle a POST to their paths, and `routes` all other requests.

    `check_request` runs before either, and may raise. `record_requests` gets the contexts of the
    decision requests in batches, after their responses.
    """

    def __init__(
        self,
        decision_handlers: Mapping[str, Callable[[Request], Awaitable[Response]]],
        routes: Sequence[Route],
        check_request: Callable[[Request], None],
        record_requests: Callable[[list[RequestContext]], None],
    ) -> None:
        self._handlers, self._check_request = decision_handlers, check_request
        posts = [Route(path, handler, methods=["POST"]) for path, handler in self._handlers.items()]
        self._router = Router([*posts, *routes], redirect_slashes=False)
        self._recorder = BufferedRecorder(record_requests)
        self._app: ASGIApp = self._route_request

    def allow_origins(self, origins: Sequence[str]) -> None:
        """Enable CORS for `origins`, on error responses too."""
        self._app = self._route_request
        if origins:
            self._app = CORSMiddleware(
                self._route_request,
                allow_origins=origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=_CORS_EXPOSED_HEADERS,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._router(scope, receive, send)
        path = _normalize_path(scope["path"])
        context = RequestContext(path, Headers(scope=scope).get("x-request-id", ""))
        # With an app in the scope, the router raises its 404 and 405 instead of sending them.
        scope = {**scope, "path": path, "app": self, "context": context}

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = message["status"]
                context.duration_s = time.monotonic() - context.started_at
                message["headers"] = _add_id_and_timing(message["headers"], context)
            await send(message)

        await self._app(scope, receive, send_with_headers)
        if scope["method"] == "POST" and path in self._handlers:
            self._recorder.add_entry(context)

    async def _route_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, handler = Request(scope, receive), self._handlers.get(scope["path"])
        try:
            self._check_request(request)
            if handler is None or scope["method"] != "POST":
                return await self._router(scope, receive, send)
            response = await handler(request)  # bypasses the router, which is slower
        except Exception as error:
            response = _build_error_response(error, scope)
        await response(scope, receive, send)


def _normalize_path(path: str) -> str:
    """Accept a base URL with or without `/v1` and a trailing slash, since clients differ."""
    if path in _API_PATHS:
        return path
    normalized = "/v1/" + "/".join(part for part in path.split("/") if part not in ("", "v1"))
    return normalized if normalized in _API_PATHS else path


def _add_id_and_timing(
    headers: Sequence[tuple[bytes, bytes]], context: RequestContext
) -> list[tuple[bytes, bytes]]:
    """Join all timings in one `server-timing` header, since some clients read only the first."""
    timings = [value for name, value in headers if name == b"server-timing"]
    timings.append(b"total;dur=%.1f" % (1000 * context.duration_s))
    return [
        *(header for header in headers if header[0] != b"server-timing"),
        (b"server-timing", b", ".join(timings)),
        (b"x-typesafe-request-id", context.request_id.encode()),
    ]


def _build_error_response(exception: Exception, scope: Scope) -> Response:
    error = convert_exception(exception, scope)
    status, body = FORMATS.get(scope["path"], SystemOne).format_error(error)
    headers = dict(exception.headers or {}) if isinstance(exception, HTTPException) else {}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    return JSONResponse(body, status, headers | build_error_headers(error))


def build_error_headers(error: CompassError) -> dict[str, str]:
    if error.retry_after_s is None:
        return {}
    return {"retry-after": str(max(1, math.ceil(error.retry_after_s)))}


def convert_exception(error: Exception, scope: Scope) -> CompassError:
    path, request_id = scope["path"], scope["context"].request_id
    match error:
        case CompassError():
            return error
        case HTTPException(status_code=404):
            return NotFound(f"Unknown path {reprlib.repr(path)}. Use {' or '.join(FORMATS)}.")
        case HTTPException(status_code=405, headers={"Allow": allowed}):
            return MethodNotAllowed(f"{path} accepts {allowed}, not {scope['method']}.")
        case ClientDisconnect():
            return UsageError("The client disconnected before the end of the body.")
    # The error's message could quote the request, so only its type and its stack are logged.
    stack = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s raised %s\n%s", request_id, type(error).__name__, stack)
    return CompassError(f"Internal error; search the server's log for {request_id}.")
