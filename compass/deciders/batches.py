"""Groups consecutive requests for `POST /v1/systemone/batch`, and sizes the groups."""

from collections.abc import Callable, Iterable, Iterator

from compass.contract.request import Request, format_content
from compass.errors import CompassError

MIN_BATCH_STATES = 8
"""Fewer states go in separate requests, which can run concurrently."""
_MAX_BATCH_CHARS = 2**17  # of all states: within the 1 MB body that proxies commonly allow
_TARGET_DURATION_S = 2.0


class BatchSizer:
    """Adapts the number of states in a batch, so that one takes about `_TARGET_DURATION_S`.

    A fast model then pays little for HTTP, and a slow one stays far from the server's deadline.
    """

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._size = MIN_BATCH_STATES

    @property
    def size(self) -> int:
        """It is 1 if the server accepts no batch of `MIN_BATCH_STATES`."""
        return min(self._size, self._max_size) if self._max_size >= MIN_BATCH_STATES else 1

    def record_success(self, state_count: int, duration_s: float) -> None:
        scale = _TARGET_DURATION_S / max(duration_s, _TARGET_DURATION_S / 4)
        self._size = max(MIN_BATCH_STATES, round(scale * state_count))

    def record_failure(self, state_count: int, status: int | None) -> None:
        """`status` is None if there was no response."""
        self._size = MIN_BATCH_STATES
        if status == 413:
            self._max_size = min(self._max_size, state_count // 2)
        elif status in (404, 405, 501):  # as from a gateway that forwards only known routes
            self._max_size = 0


def group_requests(
    requests: Iterable[Request | CompassError], get_size: Callable[[], int]
) -> Iterator[list[Request | CompassError]]:
    """Yield `requests` in order, alone or in batches of up to `get_size()` with one rubric.

    `get_size` may query the server, so it is first called at the `MIN_BATCH_STATES`th request.
    """
    group: list[Request | CompassError] = []
    previous, char_count = None, 0
    for count, request in enumerate(requests, 1):
        if isinstance(request, Request):
            state_chars = len(format_content(request.state))
            char_count += state_chars
            if previous and (
                char_count > _MAX_BATCH_CHARS or not _is_same_rubric(previous, request)
            ):
                yield from _split_small_group(group, get_size)
                group, char_count = [], state_chars
            previous = request
        group.append(request)
        if count >= MIN_BATCH_STATES and len(group) >= get_size():
            yield from _split_small_group(group, get_size)
            group, previous, char_count = [], None, 0
    yield from _split_small_group(group, get_size)


def _split_small_group(
    group: list[Request | CompassError], get_size: Callable[[], int]
) -> list[list[Request | CompassError]]:
    request_count = sum(isinstance(request, Request) for request in group)
    is_batch = request_count > 1 and len(group) >= MIN_BATCH_STATES and get_size() > 1
    return [group] if is_batch else [[request] for request in group]


def _is_same_rubric(first: Request, second: Request) -> bool:
    """Dict equality would ignore key order, which affects a prompt and a response."""
    if list(first.questions) != list(second.questions):
        return False
    return all(
        a is b
        or (
            a.fingerprint == b.fingerprint
            and (a.type != "choice" or list(a.criteria) == list(b.criteria or ()))
        )
        for a, b in zip(first.questions.values(), second.questions.values(), strict=True)
    )
