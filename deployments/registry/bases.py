"""Assigns each head-only version a base deployment: one whose replicas hold the same weights.

A head-only version's own deployment stays at zero replicas while it has a base.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from compass.errors import CompassError
from deployments.messages import RuntimeInfo, VersionId
from deployments.registry.status import STATUS_RANK, DeployedVersion, Versions

logger = logging.getLogger("ray.serve")

LoadResults = list[RuntimeInfo | CompassError]
"""One for each replica that serves a version."""


def select_base(version: DeployedVersion, deployed: Versions) -> DeployedVersion | None:
    """Return the best deployment for `version`, or None until a possible base has been built."""
    if not version.is_head_only or version.status in ("ready", "failed"):
        return version
    candidates = [
        (STATUS_RANK[other.status], other.is_head_only, other.name)
        for other in deployed.values()
        if other.weights == version.weights
        and other.status != "failed"
        and not other.is_removed
        and other.metadata
        and other.metadata.needs_model
    ]
    base = deployed[min(candidates)[-1]]
    any_building = any(other.is_building for other in deployed.values())
    return None if any_building and base.is_head_only and base.status == "on_demand" else base


class BaseResolver:
    """A head-only version is ready once its base's replicas have loaded and validated its heads."""

    def __init__(
        self,
        load_on_replicas: Callable[[DeployedVersion], Awaitable[LoadResults]],
        on_loaded: Callable[[], None],
    ) -> None:
        self._load_on_replicas, self._on_loaded = load_on_replicas, on_loaded
        self._load_tasks: dict[VersionId, tuple[tuple[str, ...], asyncio.Task[None]]] = {}
        """Each with the ids of the replicas that it was started for."""
        self._results: dict[VersionId, LoadResults] = {}
        self._resolved: Versions = {}

    def mark_loaded(self, version: DeployedVersion) -> None:
        """Record that `version` was ready before this process started."""
        self._results[version.version_id] = []

    def resolve_versions(self, deployed: Versions) -> Versions:
        """Return each configured version with its base, and the status that callers see."""
        current_ids = {version.version_id for version in deployed.values()}
        for version_id in self._load_tasks.keys() - current_ids:
            self._load_tasks.pop(version_id)[1].cancel()
        self._results = {key: value for key, value in self._results.items() if key in current_ids}
        self._resolved = {
            name: self._resolve_version(version, deployed)
            for name, version in deployed.items()
            if not version.is_removed
        }
        return self._resolved

    def _resolve_version(self, version: DeployedVersion, deployed: Versions) -> DeployedVersion:
        base = select_base(version, deployed)
        is_ready = base is not None and base.status == "ready"
        if not is_ready and (interim := self._find_interim_base(version, deployed)):
            version, base = replace(version, next_base=base.name if base else None), interim
        if base is None:
            return replace(version, status="loading")
        if base is not version:
            reason = "" if version.status == "failed" else version.reason
            version = replace(version, status=base.status, reason=reason)
            version = replace(version, base=base.name, replica_ids=base.replica_ids)
        if version.status != "ready" or version.metadata is None:
            return version
        self._start_load(version)
        results = self._results.get(version.version_id)
        if version.base and results is None:
            return replace(version, status="loading")
        if version.base and (errors := [r for r in results or () if isinstance(r, CompassError)]):
            return replace(version, status="failed", reason=str(errors[0]))
        runtimes = tuple(result for result in results or () if isinstance(result, RuntimeInfo))
        return replace(version, runtimes=runtimes)

    def _find_interim_base(
        self, version: DeployedVersion, deployed: Versions
    ) -> DeployedVersion | None:
        """Return a deployment that can serve `version` until its selected base is ready."""
        if version.metadata is None or version.metadata.name != version.name:
            return None
        ready = {name: other for name, other in deployed.items() if other.status == "ready"}
        previous = self._resolved.get(version.name)
        if previous and previous.version_id == version.version_id:
            base = ready.get(previous.base or "")
            # After an entry changes, only its earlier replicas are known to hold the same weights.
            is_unchanged = base and set(base.replica_ids) <= set(previous.replica_ids)
            if is_unchanged and (version.is_head_only or version.status != "failed"):
                return base
        for base in ready.values():
            if version.is_head_only and base.is_removed and base.weights == version.weights:
                return base
        return None

    def _start_load(self, version: DeployedVersion) -> None:
        """Load once for each set of replicas. Earlier results stay valid until it completes."""
        replica_ids, task = self._load_tasks.get(version.version_id, (None, None))
        if replica_ids != version.replica_ids:
            if task:
                task.cancel()
            task = asyncio.create_task(self._load_version(version))
            self._load_tasks[version.version_id] = version.replica_ids, task

    async def _load_version(self, version: DeployedVersion) -> None:
        try:
            self._results[version.version_id] = await self._load_on_replicas(version)
        except Exception as error:  # a replica died, or the controller is unavailable
            logger.warning("Failed to load %s: %s", version.name, type(error).__name__)
            del self._load_tasks[version.version_id]  # so that the next poll retries
        else:
            self._on_loaded()
