"""Waits for calls to replicas. Serve retries no dead replica's calls, and a deleted one's hang."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError, ReplicaUnavailableError

from compass.errors import CompassError

MAX_ATTEMPTS = 3
_REPLICA_ERRORS = (RayActorError, DeploymentUnavailableError, ReplicaUnavailableError)


class ReplicaLost(Exception):
    """The calls should be retried."""


async def wait_for_calls(calls: Sequence[Any], deployment_lost: asyncio.Future[None]) -> list[Any]:
    """Return the results of `calls`, which are already running. A returned error is raised."""
    results = []
    try:
        async with asyncio.timeout(None) as timeout:

            def expire_timeout(_: object) -> None:
                with suppress(RuntimeError):  # the results arrived in the same loop iteration
                    timeout.reschedule(0)

            deployment_lost.add_done_callback(expire_timeout)
            for call in calls:
                if isinstance(result := await call, CompassError):
                    raise result
                results.append(result)
    except (TimeoutError, *_REPLICA_ERRORS):
        raise ReplicaLost from None
    finally:
        deployment_lost.remove_done_callback(expire_timeout)
        # After a disconnect, a timeout or a failed call, cancel the remaining ones.
        for call in calls[len(results) :]:
            with suppress(*_REPLICA_ERRORS):  # a call that was never assigned raises again
                call.cancel()
    return results
