"""The batch scheduler, against a replica's real admission control and a simulated model."""

import asyncio
from types import SimpleNamespace

import pytest

from compass import errors
from deployments.ingress.batch_scheduler import BatchScheduler
from deployments.replica.admission import AdmissionController

pytestmark = pytest.mark.anyio

MAX_WAIT_S = 80


@pytest.fixture
def anyio_backend():
    return "asyncio"


class StubRequestState:
    remaining_tokens = 100


class StubReplica:
    """It answers in order of arrival, and estimates one second for each request."""

    def __init__(self):
        self._admission, self._lock = AdmissionController(100), asyncio.Lock()
        self._admission.record_batch(100, 1.0)
        self.answered, self.rejected_count = [], 0

    async def decide_state(self, request, max_wait_s):
        try:
            with self._admission.admit_request(StubRequestState(), max_wait_s):
                async with self._lock:
                    for _ in range(5):
                        await asyncio.sleep(0)
                    self.answered.append(request)
                    return SimpleNamespace(request=request)
        except errors.Overloaded:
            self.rejected_count += 1
            raise


def run_batch(requests, decide_state, admit_state=lambda: None, deadline_s=60):
    scheduler = BatchScheduler(requests, admit_state, decide_state, MAX_WAIT_S)
    return asyncio.create_task(scheduler.run_states(deadline_s))


async def test_a_single_request_waits_behind_few_states_of_large_batches():
    replica, admissions = StubReplica(), []
    requests = [[(batch, index) for index in range(256)] for batch in range(4)]
    tasks = [run_batch(r, replica.decide_state, lambda: admissions.append(1)) for r in requests]
    queue_lengths = []
    while not all(task.done() for task in tasks):
        answered_count = len(replica.answered)
        await replica.decide_state("single", MAX_WAIT_S)
        queue_lengths.append(len(replica.answered) - answered_count - 1)
    assert MAX_WAIT_S / 16 < max(queue_lengths) <= MAX_WAIT_S / 8 + 1 + len(tasks)
    assert [[outcome.request for outcome in task.result()] for task in tasks] == requests
    assert len(replica.answered) == 4 * 256 + len(queue_lengths)
    assert len(admissions) == 4 * 255
    assert 0 < replica.rejected_count <= 4 * (64 + 256)  # the first window, and one per answer


async def test_batches_are_rejected_while_single_requests_are_still_admitted():
    replica = StubReplica()
    tasks = [run_batch(list(range(4)), replica.decide_state) for _ in range(2 * MAX_WAIT_S)]
    for _ in range(3):
        await asyncio.sleep(0)
    assert replica.rejected_count > MAX_WAIT_S
    assert (await replica.decide_state("single", MAX_WAIT_S)).request == "single"
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert {type(result) for result in results} == {list, errors.Overloaded}


async def test_the_deadline_keeps_finished_answers_and_cancels_the_other_states():
    cancelled = []

    async def decide_state(request, max_wait_s):
        try:
            return request if request == "fast" else await asyncio.Future()
        except asyncio.CancelledError:
            cancelled.append(request)
            raise

    outcomes = await run_batch(["slow", "fast"], decide_state, deadline_s=0.05)
    assert (type(outcomes[0]), outcomes[1]) == (errors.DeadlineExceeded, "fast")
    assert cancelled == ["slow"]
    with pytest.raises(errors.DeadlineExceeded):
        await run_batch(["slow", errors.UsageError()], decide_state, deadline_s=0.01)


async def test_an_unavailable_model_fails_the_batch_only_if_no_state_is_answered():
    async def decide_state(request, max_wait_s):
        if request == "escalated":
            raise errors.Unavailable("The fallback is down.")
        return request

    outcomes = await run_batch(["escalated"] * 20 + ["local"], decide_state)
    assert (type(outcomes[0]), outcomes[-1]) == (errors.Unavailable, "local")
    with pytest.raises(errors.Unavailable):
        await run_batch(["escalated"] * 20, decide_state)


async def test_states_that_start_together_have_one_max_wait_so_that_they_share_calls():
    calls, release = [], asyncio.Event()

    async def decide_state(request, max_wait_s):
        calls.append(max_wait_s)
        await release.wait()

    task = run_batch(list(range(50)), decide_state)
    for _ in range(2):
        await asyncio.sleep(0)
    assert calls == [MAX_WAIT_S / 8] * 50
    release.set()
    await task
