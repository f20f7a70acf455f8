"""A `Decider` that runs a version in this process, with the same code as a server."""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched, tee
from typing import Any

from compass.contract.limits import Limits
from compass.contract.request import Request
from compass.contract.response import Response
from compass.deciders.base import Decider
from compass.deciders.fallback import check_fallback_url
from compass.deciders.remote import RemoteDecider
from compass.encoders.encoder import load_encoder
from compass.encoders.jobs import EncoderRunner
from compass.errors import CompassError
from compass.runtime.pipeline import Pipeline, RequestPlan
from compass.runtime.settings import Settings
from compass.versions.version import Version

_BLOCK_SIZE = 1024  # a stage that few requests need reads no further ahead than this

type _Entry = RequestPlan | CompassError


class LocalDecider:
    """It is thread-safe. The constructor loads the weights that every request needs.

    With an encoder head or a fallback, a language model loads when a question first needs it.
    """

    def __init__(
        self,
        version: Version,
        settings: Settings = Settings(),
        limits: Limits = Limits(),
        fallback_url: str | None = None,
    ) -> None:
        self.version: Version | None = version
        self.name, self.tuned = version.spec.name, version.tuned
        self._pipeline, self._limits = Pipeline.from_version(version), limits
        spec = version.spec
        address = check_fallback_url(spec, fallback_url)

        def load_model() -> Any:
            from compass.runtime.model import Model  # importing the engines takes a second

            return Model(version, settings, cache_checks=True)

        def open_fallback() -> Decider:
            if version.local_fallback:
                return LocalDecider(version.local_fallback, settings, limits)
            assert address and spec.fallback
            return RemoteDecider(address, spec.fallback.name)

        self._get_model, self._get_fallback = _load_once(load_model), _load_once(open_fallback)
        if spec.encoder:
            self._encoder = EncoderRunner(load_encoder(spec.encoder, settings.device))
            self._pipeline.check_size(self._encoder.encoder.size)
        self._has_one_stage = not (spec.encoder or spec.fallback)
        if not (spec.fallback or any(head.is_encoder_head for head in spec.heads.values())):
            self._get_model()

    @property
    def model(self) -> Any:
        """The version's `Model`."""
        return self._get_model()

    def answer_each(
        self, requests: Iterable[Request | CompassError]
    ) -> Iterator[Response | CompassError]:
        plans = (
            r if isinstance(r, CompassError) else RequestPlan(self._pipeline, r) for r in requests
        )
        blocks = [plans] if self._has_one_stage else batched(plans, _BLOCK_SIZE)
        for block in blocks:
            entries = _run_stage(block, RequestPlan.get_length_check, self._check_lengths)
            entries = _run_stage(entries, self._get_encoder_input, self._run_encoder)
            entries = _run_stage(entries, RequestPlan.get_model_request, self._run_model)
            entries = _run_stage(entries, RequestPlan.get_fallback_request, self._run_fallback)
            for entry in entries:
                yield entry if isinstance(entry, CompassError) else entry.build_response()

    def _check_lengths(self, items: Iterator[tuple[RequestPlan, Request]]) -> Iterator[_Entry]:
        check_length = partial(self._get_model().check_state_length, limits=self._limits)
        return (_record_result(plan, check_length, request) for plan, request in items)

    def _get_encoder_input(self, plan: RequestPlan) -> Any:
        return plan.get_encoder_request(self._limits)

    def _run_encoder(self, items: Iterator[tuple[RequestPlan, Any]]) -> Iterator[_Entry]:
        plans, requests = tee(items)
        results = self._encoder.run_requests(request for _, request in requests)
        for (plan, _), result in zip(plans, results, strict=True):
            yield _record_result(plan, plan.record_embedding, result)

    def _run_model(self, items: Iterator[tuple[RequestPlan, Request]]) -> Iterator[_Entry]:
        model, (plans, requests) = self._get_model(), tee(items)

        def prepare_request(plan: RequestPlan, request: Request) -> Any:
            try:
                return model.prepare_request(request, self._limits, similarities=plan.similarities)
            except CompassError as error:
                return error

        states = model.run_requests(prepare_request(*item) for item in requests)
        for (plan, _), state in zip(plans, states, strict=True):
            if isinstance(state, CompassError) and plan.can_escalate(state):
                yield plan
            else:
                yield _record_result(plan, partial(_record_state, plan), state)

    def _run_fallback(self, items: Iterator[tuple[RequestPlan, Request]]) -> Iterator[_Entry]:
        plans, requests = tee(items)
        responses = self._get_fallback().answer_each(request for _, request in requests)
        for (plan, _), response in zip(plans, responses, strict=True):
            yield _record_result(plan, plan.record_fallback, response)


def _run_stage[T](
    entries: Iterable[_Entry],
    get_input: Callable[[RequestPlan], T | None],
    run: Callable[[Iterator[tuple[RequestPlan, T]]], Iterator[_Entry]],
) -> Iterator[_Entry]:
    """Yield `entries` in order, after `run` for those that have an input. `run` may prefetch."""
    items, prefetched = tee(
        (e, get_input(e) if isinstance(e, RequestPlan) else None) for e in entries
    )
    # Until an input occurs, `run` must hold no reference to the entries before it.
    for entry, stage_input in items:
        if stage_input is not None:
            break
        next(prefetched)
        yield entry
    else:
        return
    results = run((e, i) for e, i in prefetched if isinstance(e, RequestPlan) and i is not None)
    yield next(results)
    for entry, stage_input in items:
        yield entry if stage_input is None else next(results)


def _record_state(plan: RequestPlan, state: Any) -> None:
    plan.record_scores(state.compute_scores(), state.input_tokens)


def _record_result[T](
    plan: RequestPlan, record: Callable[[T], None], result: T | CompassError
) -> _Entry:
    if isinstance(result, CompassError):
        return result
    try:
        record(result)
    except CompassError as error:
        return error
    return plan


def _load_once[T](load: Callable[[], T]) -> Callable[[], T]:
    lock = threading.Lock()
    loaded: list[T] = []

    def get_loaded() -> T:
        with lock:
            if not loaded:
                loaded.append(load())
        return loaded[0]

    return get_loaded
