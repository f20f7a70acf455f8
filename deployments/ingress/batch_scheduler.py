"""Schedules the states of one batch request, so that they cannot starve single requests."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from compass.contract.request import Request
from compass.errors import (
    CompassError,
    DeadlineExceeded,
    Overloaded,
    RetryableError,
    Unavailable,
    UnknownModel,
)
from deployments.ingress.dispatch import DecisionResult

type StateOutcome = DecisionResult | CompassError

_INITIAL_WINDOW = 64  # states that start together share an encoder's call
_MAX_WINDOW = 128
# Fractions of `max_wait_s`. Both are below 1, so a replica rejects batches before single requests.
_SERIAL_WAIT_FRACTION = 1 / 2  # once the window has shrunk to one state
_CONCURRENT_WAIT_FRACTION = 1 / 8
_SERVICE_ERRORS = (RetryableError, Unavailable, UnknownModel, DeadlineExceeded)


class BatchScheduler:
    """Keeps a window of states in flight, in order, and adapts it to the replicas' admission.

    The window grows by one with each answer, and shrinks to the states in flight when a replica
    rejects one, which is then sent again. So a replica's queue holds little of a batch at a time.

    `admit_state` applies the rate limits to a state after the first. `decide_state` takes a state's
    request and its `max_wait_s`. Both raise only `CompassError`.
    """

    def __init__(
        self,
        requests: Sequence[Request | CompassError],
        admit_state: Callable[[], None],
        decide_state: Callable[[Request, float], Awaitable[DecisionResult]],
        max_wait_s: float,
    ) -> None:
        self._requests, self._max_wait_s = requests, max_wait_s
        self._admit_state, self._decide_state = admit_state, decide_state
        self._pending, self._admitted_count = deque(range(len(requests))), 1
        self._window, self._in_flight_count = _INITIAL_WINDOW, 0
        self._outcomes: dict[int, StateOutcome] = {}
        self._stop_error: CompassError | None = None

    async def run_states(self, deadline_s: float) -> list[StateOutcome]:
        """A rate limit, an overload or the deadline is the outcome of every remaining state.

        If no state was answered, an error that no state caused is raised instead, so that an HTTP
        client's own retries apply.
        """
        try:
            async with asyncio.timeout(deadline_s), asyncio.TaskGroup() as tasks:
                self._start_states(tasks)
        except TimeoutError:
            self._stop_error = DeadlineExceeded(f"The batch exceeded deadline_s={deadline_s:g}.")
        if self._stop_error:
            for index, request in enumerate(self._requests):
                error = request if isinstance(request, CompassError) else self._stop_error
                self._outcomes.setdefault(index, error)
        outcomes = [self._outcomes[index] for index in range(len(self._requests))]
        service_errors = [outcome for outcome in outcomes if isinstance(outcome, _SERVICE_ERRORS)]
        if service_errors and all(isinstance(outcome, CompassError) for outcome in outcomes):
            raise service_errors[0]
        return outcomes

    def _start_states(self, tasks: asyncio.TaskGroup) -> None:
        while self._pending and self._in_flight_count < self._window and not self._stop_error:
            index = self._pending.popleft()
            if index == self._admitted_count:  # a state that is sent again counts once
                try:
                    self._admit_state()
                except CompassError as error:
                    self._stop_error = error
                    return
                self._admitted_count += 1
            if isinstance(request := self._requests[index], CompassError):
                self._outcomes[index] = request
            else:
                tasks.create_task(self._run_state(tasks, index, request, self._window == 1))
                self._in_flight_count += 1

    async def _run_state(
        self, tasks: asyncio.TaskGroup, index: int, request: Request, is_serial: bool
    ) -> None:
        wait_fraction = _SERIAL_WAIT_FRACTION if is_serial else _CONCURRENT_WAIT_FRACTION
        try:
            outcome = await self._decide_state(request, wait_fraction * self._max_wait_s)
        except CompassError as error:
            if isinstance(error, Overloaded) and not is_serial:
                self._pending.appendleft(index)
                self._window = max(1, min(self._window, self._in_flight_count - 1))
            else:
                self._outcomes[index] = error
                if isinstance(error, RetryableError):
                    self._stop_error = error
        else:
            self._outcomes[index], self._window = outcome, min(_MAX_WINDOW, self._window + 1)
        self._in_flight_count -= 1
        self._start_states(tasks)
