"""Selects one deployment for each sentence encoder, and sends it the states to embed."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from compass.encoders.messages import EncoderRequest, EncoderResult, group_requests
from compass.errors import CompassError, Unavailable
from deployments import ray_internals
from deployments.encoder.build import ENCODER_DEPLOYMENT
from deployments.messages import EmbedResult, Timing
from deployments.registry.calls import MAX_ATTEMPTS, ReplicaLost, wait_for_calls
from deployments.registry.status import STATUS_RANK, Status, is_removed, parse_deployment

_MAX_CALL_CHARS = 8000

type _Waiter = asyncio.Future[tuple[EncoderResult | CompassError, Timing]]


@dataclass(frozen=True)
class EncoderHost:
    """The encoder deployment in one application."""

    application: str
    key: str
    status: Status
    reason: str = ""
    is_removed: bool = False


def parse_hosts(
    details: dict[str, Any], previous: dict[str, EncoderHost]
) -> dict[str, EncoderHost]:
    """Return the hosts by application name."""
    hosts = {}
    for name, app in details["applications"].items():
        if app["status"] == "DELETING":
            continue
        if deployment := app["deployments"].get(ENCODER_DEPLOYMENT):
            if key := (deployment["deployment_config"].get("user_config") or {}).get("key"):
                app_reason = ray_internals.get_failure_reason(app)
                status, reason, _ = parse_deployment(deployment, app_reason)
                # If only the rest of the application has failed, another may host the encoder.
                if status == "ready" or not app_reason or ray_internals.has_failed(deployment):
                    hosts[name] = EncoderHost(name, key, status, reason, is_removed(app))
        elif not app["deployments"] and name in previous and previous[name].status == "ready":
            hosts[name] = replace(previous[name], is_removed=is_removed(app))  # it is being rebuilt
    return hosts


class EncoderPool:
    """Requests that arrive in one iteration of the event loop share their calls."""

    def __init__(self, details: dict[str, Any], refreshed: asyncio.Event) -> None:
        self.hosts, self._refreshed = parse_hosts(details, {}), refreshed
        self._handles: dict[str, Any] = {}
        self._scale_up_calls: dict[str, Any] = {}
        self._loss_futures: dict[str, asyncio.Future[None]] = defaultdict(asyncio.Future)
        self._queues: dict[tuple[str, float], list[tuple[EncoderRequest, _Waiter]]] = {}
        self._tasks: set[asyncio.Task[EmbedResult]] = set()

    def update_hosts(self, hosts: dict[str, EncoderHost]) -> None:
        self.hosts = hosts
        usable = {name for name, host in hosts.items() if host.status != "failed"}
        for name in self._loss_futures.keys() - usable:
            self._loss_futures.pop(name).set_result(None)
        for name in list(self._scale_up_calls):
            if name not in usable or hosts[name].status == "ready":
                self._scale_up_calls.pop(name).cancel()
        self._handles = {name: handle for name, handle in self._handles.items() if name in hosts}

    def start_host(self, key: str) -> EncoderHost | None:
        """Return the host for `key`, after scaling it from zero if necessary.

        A removed application's host serves until another has replaced it. Every host of a key
        loads the same files, so after one has failed, no other is started.
        """
        hosts = sorted((h for h in self.hosts.values() if h.key == key), key=_rank_host)
        failed = [host for host in hosts if host.status == "failed" and not host.is_removed]
        if failed and hosts[0].status != "ready":
            return failed[0]
        host = next((host for host in hosts if not host.is_removed), None)
        if host and host.status == "on_demand" and host.application not in self._scale_up_calls:
            handle = self._get_handle(host).options(method_name="trigger_scale_up")
            self._scale_up_calls[host.application] = ray_internals.start_call(handle)
        return hosts[0] if hosts else None

    def list_applications(self, keys: Collection[str]) -> set[str]:
        """Return the applications whose deployments serve `keys` now."""
        return {host.application for host in map(self.start_host, keys) if host}

    async def embed_request(
        self, key: str, request: EncoderRequest, max_wait_s: float
    ) -> tuple[EncoderResult, Timing]:
        loop = asyncio.get_running_loop()
        if not self._queues:
            loop.call_soon(self._flush_queues)
        waiter: _Waiter = loop.create_future()
        self._queues.setdefault((key, max_wait_s), []).append((request, waiter))
        result, timing = await waiter
        if isinstance(result, CompassError):
            raise result
        return result, timing

    def _flush_queues(self) -> None:
        queues, self._queues = self._queues, {}
        for (key, max_wait_s), entries in queues.items():
            remaining = (waiter for _, waiter in entries)
            for group in group_requests((request for request, _ in entries), _MAX_CALL_CHARS):
                waiters = [next(remaining) for _ in group]
                task = asyncio.create_task(self._call_host(key, group, max_wait_s))
                self._tasks.add(task)
                task.add_done_callback(partial(self._resolve_waiters, waiters))
                waiters[-1].add_done_callback(partial(_cancel_if_abandoned, task, waiters))

    def _resolve_waiters(self, waiters: list[_Waiter], task: asyncio.Task[EmbedResult]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        for index, waiter in enumerate(waiters):
            if waiter.done():
                continue
            if task.cancelled() or error:
                waiter.set_exception(error or Unavailable("The encoder's call was cancelled."))
            else:
                waiter.set_result((task.result().results[index], task.result().timing))

    async def _call_host(
        self, key: str, requests: list[EncoderRequest], max_wait_s: float
    ) -> EmbedResult:
        for attempt in range(MAX_ATTEMPTS):
            if attempt > 1:  # the whole deployment may have been deleted
                await self._refreshed.wait()
            while not (host := self.start_host(key)) or host.status != "ready":
                if host and host.status == "failed":
                    raise Unavailable(f"The sentence encoder is not available. {host.reason}")
                await self._refreshed.wait()
            call = ray_internals.start_call(self._get_handle(host), requests, max_wait_s)
            with suppress(ReplicaLost):
                return (await wait_for_calls([call], self._loss_futures[host.application]))[0]
        raise Unavailable(f"The sentence encoder lost a replica in {MAX_ATTEMPTS} attempts.")

    def _get_handle(self, host: EncoderHost) -> Any:
        if (name := host.application) not in self._handles:
            handle = ray_internals.create_handle(ENCODER_DEPLOYMENT, name, "embed_requests")
            self._handles[name] = handle
        return self._handles[name]


def _rank_host(host: EncoderHost) -> tuple[int, bool, str]:
    return STATUS_RANK[host.status], host.is_removed, host.application


def _cancel_if_abandoned(task: asyncio.Task[Any], waiters: list[_Waiter], _: object) -> None:
    if all(waiter.cancelled() for waiter in waiters):
        task.cancel()
