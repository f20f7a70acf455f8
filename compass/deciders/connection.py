"""An authenticated HTTP client for one server, with retries."""

import weakref
from collections import Counter
from concurrent.futures import CancelledError
from functools import cache
from threading import Event
from typing import Any

import httpx
import tenacity

from compass.deciders.address import ServerAddress
from compass.deciders.responses import BUSY_STATUSES, parse_retry_after
from compass.errors import Unavailable, UsageError

DEFAULT_RETRY_TIMEOUT_S = 300.0
_MAX_ATTEMPTS = 3
_RETRIED_STATUSES = {408, 429, *range(500, 600)} - {501}  # 501 Not Implemented is permanent
_BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=10) + tenacity.wait_random(0, 0.25)
_MIN_DELAY_S = 0.05
_TIMEOUT = httpx.Timeout(600, connect=10)


class Connection:
    """Thread-safe, with keep-alive.

    A busy server is retried for up to `retry_timeout_s`. Server errors and connection errors get
    three attempts each.
    """

    def __init__(
        self, address: ServerAddress, key: str | None = None, retry_timeout_s: float = 0
    ) -> None:
        self._address, self._retry_timeout_s = address, retry_timeout_s
        self._build_url = cache(address.build_url)  # httpx parses URLs slowly
        key = address.get_key() if key is None else key.strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError("The API key has characters that are invalid in an HTTP header.")
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            limits=limits,
            follow_redirects=False,
            # An explicit transport disables HTTP_PROXY, which would send a local key elsewhere.
            transport=httpx.HTTPTransport(limits=limits) if address.is_localhost else None,
        )
        weakref.finalize(self, self._client.close)

    def post_once(self, route: str, body: Any) -> httpx.Response | None:
        """POST `body` with no retry. Return None if there is no response."""
        try:
            return self._client.post(self._build_url(route), json=body)
        except httpx.HTTPError:
            return None

    def send_request(
        self, route: str, body: Any = None, cancelled: Event | None = None, retry_busy: bool = True
    ) -> httpx.Response:
        """POST `body`, or GET if it is None, and return the last response, whatever its status."""
        cancelled, method = cancelled or Event(), "GET" if body is None else "POST"
        failure_counts: Counter[str] = Counter()

        def send_once() -> httpx.Response:
            if cancelled.is_set():
                raise CancelledError
            response = self._client.request(method, self._build_url(route), json=body)
            if response.status_code in _RETRIED_STATUSES:
                response.raise_for_status()
            return response

        def should_stop(state: tenacity.RetryCallState) -> bool:
            response, delay_s = _get_last_response(state), state.upcoming_sleep
            if response is not None and response.status_code in BUSY_STATUSES:
                elapsed_s = state.seconds_since_start or 0
                return not retry_busy or elapsed_s + delay_s > self._retry_timeout_s
            kind = "connection" if response is None else "server"
            failure_counts[kind] += 1
            return failure_counts[kind] >= _MAX_ATTEMPTS or delay_s > DEFAULT_RETRY_TIMEOUT_S

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(httpx.HTTPError),
            wait=_compute_delay,
            stop=should_stop,
            sleep=cancelled.wait,  # type: ignore[arg-type]
            reraise=True,
        )
        try:
            return retrying(send_once)
        except httpx.HTTPStatusError as error:
            return error.response
        except httpx.HTTPError as error:
            reason = str(error) or type(error).__name__
            raise Unavailable(f"No response from {self._address}: {reason}") from None


def _get_last_response(state: tenacity.RetryCallState) -> httpx.Response | None:
    error = state.outcome.exception() if state.outcome else None
    return error.response if isinstance(error, httpx.HTTPStatusError) else None


def _compute_delay(state: tenacity.RetryCallState) -> float:
    response = _get_last_response(state)
    retry_after_s = parse_retry_after(response) if response is not None else None
    return _BACKOFF(state) if retry_after_s is None else max(_MIN_DELAY_S, retry_after_s)
