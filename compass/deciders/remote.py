"""A `Decider` for any server of `POST /v1/systemone`."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from threading import Event
from typing import Any

import httpx
from pydantic import TypeAdapter

from compass.contract.listing import FallbackInfo
from compass.contract.request import LATEST, Request, validate_request
from compass.contract.response import Response
from compass.contract.tuned import TunedQuestion
from compass.deciders import responses
from compass.deciders.address import ROUTE, ServerAddress
from compass.deciders.batches import BatchSizer, group_requests
from compass.deciders.connection import DEFAULT_RETRY_TIMEOUT_S, Connection
from compass.errors import CompassError, ModelError, Unavailable, UsageError
from compass.versions.version import Version

DEFAULT_CONCURRENCY = 32
_BATCH_ROUTE = f"{ROUTE}/batch"
_MODELS_ROUTE = "/v1/models"
PORTABLE_LATEST = "jev-latest"  # the only alias that all System One servers accept
_PROBE = validate_request(
    {"state": "Hello.", "questions": {"q": {"type": "noul", "instructions": "A greeting?"}}}
)
_PREFETCH_FACTOR = 4  # requests queued per connection, so that a slow one leaves no other idle
_BATCH_WEIGHT = 32  # the requests that a queued batch counts as, so by default four are in flight

type _Result = Response | CompassError | Future[Response | CompassError]


class RemoteDecider:
    """The constructor sends a small probe request, to learn the pinned version behind `model`.

    A string `url` is the user's default server, which may receive `COMPASS_API_KEY`. Each call of
    `answer_each` has at most `concurrency` requests in flight. Consecutive requests with the same
    questions go in batches if the server has that route.
    """

    version: Version | None = None

    def __init__(
        self,
        url: str | ServerAddress,
        model: str = LATEST,
        *,
        key: str | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        retry_timeout_s: float = DEFAULT_RETRY_TIMEOUT_S,
    ) -> None:
        self.address = ServerAddress.from_url(url, is_default=True) if isinstance(url, str) else url
        self._concurrency = concurrency
        self._model_entry: dict[str, Any] | None = None
        self._connection = Connection(self.address, key, retry_timeout_s)
        self._model = PORTABLE_LATEST if model == LATEST else model
        self.name = self._fetch_pinned_name(self._model)
        # The pinned name is unaffected if the alias moves, but not every server accepts it.
        with suppress(UsageError):
            if self.name != self._model and self._fetch_pinned_name(self.name) == self.name:
                self._model = self.name

    @cached_property
    def tuned(self) -> list[TunedQuestion]:
        """Empty if the server lists no tuned questions, or has no model listing."""
        entry = self._fetch_model_entry()
        return TypeAdapter(list[TunedQuestion]).validate_python(entry.get("x_tuned", []))

    @cached_property
    def fallback(self) -> FallbackInfo | None:
        """None unless the server lists the version as a cascade."""
        fields = self._fetch_model_entry().get("x_fallback")
        return FallbackInfo.model_validate(fields) if fields else None

    def answer_each(
        self, requests: Iterable[Request | CompassError]
    ) -> Iterator[Response | CompassError]:
        queue: deque[tuple[int, Future[list[_Result]] | Future[Response | CompassError]]] = deque()
        queued_weight, max_weight = 0, _PREFETCH_FACTOR * self._concurrency
        executor, cancelled = ThreadPoolExecutor(self._concurrency), Event()

        def submit_request(request: Request | CompassError) -> Future[Response | CompassError]:
            return executor.submit(self._answer_request, request, cancelled)

        def pop_results() -> Iterator[Response | CompassError]:
            nonlocal queued_weight
            weight, future = queue.popleft()
            queued_weight -= weight
            for result in value if isinstance(value := future.result(), list) else [value]:
                yield result.result() if isinstance(result, Future) else result

        try:
            for group in group_requests(requests, lambda: self._batch_sizer.size):
                if len(group) > 1:
                    future = executor.submit(self._answer_batch, group, submit_request)
                    queue.append((_BATCH_WEIGHT, future))
                else:
                    queue.append((1, submit_request(group[0])))
                queued_weight += queue[-1][0]
                while queue and (queued_weight >= max_weight or queue[0][1].done()):
                    yield from pop_results()
            while queue:
                yield from pop_results()
        finally:
            cancelled.set()
            executor.shutdown(wait=False, cancel_futures=True)

    def _fetch_model_entry(self, retry_busy: bool = True) -> dict[str, Any]:
        if self._model_entry is None:
            response = self._connection.send_request(_MODELS_ROUTE, retry_busy=retry_busy)
            if response.status_code in responses.BUSY_STATUSES:
                raise responses.parse_error(response, self.address)
            models = _parse_models(response) or []
            self._model_entry = next((m for m in models if m.get("name") == self.name), {})
        return self._model_entry

    @cached_property
    def _batch_sizer(self) -> BatchSizer:
        """The route is used only if the listing, which is free, gives its limit."""
        try:
            return BatchSizer(
                int(self._fetch_model_entry(retry_busy=False)["x_limits"]["max_batch_states"])
            )
        except CompassError, LookupError, TypeError, ValueError:
            return BatchSizer(0)

    def _answer_batch(
        self,
        group: list[Request | CompassError],
        submit_request: Callable[[Request], Future[Response | CompassError]],
    ) -> list[_Result]:
        """Send the batch once, then send alone each state that got no answer or permanent error.

        So retries, and the test of whether an error concerns one state, are those of one request.
        """
        requests = [request for request in group if isinstance(request, Request)]
        body = requests[0].model_dump(exclude_unset=True, include={"questions"})
        body |= {"model": self._model, "states": [request.state for request in requests]}
        started_at = time.monotonic()
        response = self._connection.post_once(_BATCH_ROUTE, body)
        duration_s = time.monotonic() - started_at
        parsed = response and responses.parse_batch_response(response, requests, self.address)
        if parsed and all(result is not None for result in parsed):
            self._batch_sizer.record_success(len(requests), duration_s)
        else:
            self._batch_sizer.record_failure(
                len(requests), response.status_code if response else None
            )
        remaining, results = iter(parsed or []), list[_Result]()
        for request in group:
            if isinstance(request, CompassError):
                results.append(request)
            elif (result := next(remaining, None)) is None or self._is_other_version(result):
                results.append(submit_request(request))
            else:
                results.append(result)
        return results

    def _is_other_version(self, result: Response | CompassError) -> bool:
        return isinstance(result, Response) and result.model != self.name

    def _fetch_pinned_name(self, model: str) -> str:
        result = responses.parse_response(self._post_request(_PROBE, model), _PROBE, self.address)
        if isinstance(result, CompassError):
            raise type(result)(f"{self.address} cannot answer as {model}: {result}")
        return result.model

    def _answer_request(
        self, request: Request | CompassError, cancelled: Event
    ) -> Response | CompassError:
        if isinstance(request, CompassError):
            return request
        try:
            response = self._post_request(request, self._model, cancelled)
        except Unavailable as error:
            if not self._is_healthy(cancelled):
                raise
            return ModelError(str(error))
        retry_busy = response.status_code not in responses.BUSY_STATUSES  # or it has timed out
        if responses.has_unknown_scope(response) and self._is_healthy(cancelled, retry_busy):
            return ModelError(responses.format_error(response, self.address))
        result = responses.parse_response(response, request, self.address)
        if isinstance(result, Response) and self._is_other_version(result):
            raise Unavailable(
                f"The version at {self.address} changed from {self.name} to {result.model}. "
                "Stopped, so that the answers of two versions are not mixed."
            )
        return result

    def _is_healthy(self, cancelled: Event, retry_busy: bool = True) -> bool:
        """Send the probe, to distinguish one request's failure from an outage or an invalid key."""
        with suppress(Unavailable):
            return self._post_request(_PROBE, self._model, cancelled, retry_busy).is_success
        return False

    def _post_request(
        self, request: Request, model: str, cancelled: Event | None = None, retry_busy: bool = True
    ) -> httpx.Response:
        body = request.model_dump(exclude_unset=True) | {"model": model}
        return self._connection.send_request(ROUTE, body, cancelled, retry_busy)


def list_models(url: str) -> list[dict[str, Any]]:
    """Fetch `GET /v1/models` from the user's default server."""
    address = ServerAddress.from_url(url, is_default=True)
    response = Connection(address).send_request(_MODELS_ROUTE)
    if not response.is_success:
        raise responses.parse_error(response, address)
    if (models := _parse_models(response)) is None:
        raise Unavailable(f"The response from {address} is not a list of models.")
    return models


def _parse_models(response: httpx.Response) -> list[dict[str, Any]] | None:
    with suppress(ValueError, KeyError, TypeError):
        return [dict(model) for model in response.json()["models"]]
    return None
