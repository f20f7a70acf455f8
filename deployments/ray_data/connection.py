"""Connects `compass run` to a Ray cluster. Ray reads its environment on import, so that is late."""

import ipaddress
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from compass.bulk.dataset.executor import Executor
from compass.errors import Unavailable, UsageError
from deployments.environment import NO_TELEMETRY_ENV, confine_to_loopback

_CONNECT_TIMEOUT_S = 10


@contextmanager
def open_executor(
    address: str, actor_count: int | None = None, actor_cpus: int | None = None
) -> Iterator[Executor]:
    """`address` is `HOST:PORT`, `auto` for this machine's cluster, or `local` to start one."""
    if address == "local" or (address != "auto" and _check_address(address)):
        confine_to_loopback()
    os.environ.update(NO_TELEMETRY_ENV)
    import ray

    from deployments.ray_data.executor import RayExecutor

    options = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:  # Ray raises a bare `Exception` when a start times out
        reason = " ".join(str(error).split())
        raise Unavailable(f"Cannot use Ray with `ray_address={address!r}`: {reason}") from None
    try:
        with redirect_stdout(sys.stderr):  # Ray prints the death of a worker or a node
            yield RayExecutor(actor_count, actor_cpus)
    finally:
        ray.shutdown()


def _check_address(address: str) -> bool:
    """Return whether `address` is on loopback. Ray would retry a closed port for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >= 2**16:
        raise UsageError(f"`ray_address=` takes HOST:PORT, auto or local (got {address!r}).")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S) as peer:
            return ipaddress.ip_address(peer.getpeername()[0]).is_loopback
    except OSError as error:
        raise Unavailable(f"No Ray cluster answers at {address}: {error}") from None
