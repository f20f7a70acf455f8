"""Parses the status of each deployed version from the Serve controller's details."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import ray

from deployments.config import VERSION_BUILDER
from deployments.messages import RuntimeInfo, VersionId
from deployments.ray_internals import get_failure_reason, has_pending_nodes
from deployments.registry.metadata import METADATA_DEPLOYMENT, VersionMetadata

_PLACEMENT_TIMEOUT_S = 20

Status = Literal["ready", "on_demand", "loading", "failed"]
STATUS_RANK = {"ready": 0, "loading": 1, "on_demand": 2, "failed": 3}


@dataclass(frozen=True)
class DeployedVersion:
    name: str
    status: Status
    metadata: VersionMetadata | None = None
    """None until the application is built."""
    reason: str = ""
    replica_ids: tuple[str, ...] = ()
    """Of the running replicas."""
    base: str | None = None
    """The other deployment whose replicas serve it, if its own do not."""
    next_base: str | None = None
    """The deployment that replaces `base` once it is ready."""
    runtimes: tuple[RuntimeInfo, ...] = ()
    is_removed: bool = False
    """Its entry was removed from the config, and its application has not been deleted yet."""

    @property
    def is_building(self) -> bool:
        return self.metadata is None and self.status == "loading"

    @property
    def is_head_only(self) -> bool:
        return self.metadata is not None and self.metadata.is_head_only

    @property
    def weights(self) -> str | None:
        return self.metadata.weights if self.metadata else None

    @property
    def replica_count(self) -> int:
        return len(self.replica_ids)

    @property
    def deployment_name(self) -> str:
        return self.base or self.name

    @property
    def version_id(self) -> VersionId:
        return VersionId(self.name, self.metadata.digest if self.metadata else "")

    @property
    def head_only_id(self) -> VersionId | None:
        """What each call must pass to the replicas of `base`."""
        return self.version_id if self.base else None


Versions = Mapping[str, DeployedVersion]
"""By version name, which is also the application's name."""


def parse_versions(details: dict[str, Any], previous: Versions) -> Versions:
    versions = {}
    for name, app in details["applications"].items():
        config = app.get("deployed_app_config") or {}
        if is_removed(app) or config.get("import_path") == VERSION_BUILDER:
            version = _parse_version(app, previous.get(name))
            versions[name] = replace(version, is_removed=is_removed(app))
    return versions


def is_removed(app: dict[str, Any]) -> bool:
    """Only a version's application outlives its entry: see `patches.py`."""
    has_entry = bool(app.get("deployed_app_config"))
    return not has_entry and app["source"] == "declarative" and app["status"] != "DELETING"


def parse_deployment(
    deployment: dict[str, Any], reason: str
) -> tuple[Status, str, tuple[str, ...]]:
    """Return its status, the reason for a failure, and the ids of its running replicas."""
    if running := [r["replica_id"] for r in deployment["replicas"] if r["state"] == "RUNNING"]:
        return "ready", "", tuple(running)
    if reason := reason or _get_placement_error(deployment):
        return "failed", reason, ()
    return "loading" if deployment["target_num_replicas"] else "on_demand", "", ()


def _parse_version(app: dict[str, Any], previous: DeployedVersion | None) -> DeployedVersion:
    name, reason = app["name"], get_failure_reason(app)
    if (holder := app["deployments"].get(METADATA_DEPLOYMENT)) is None:
        # While a changed entry is built, or if its build fails, Serve lists no deployments. Yet
        # its replicas keep running, and so does a head-only version's base.
        is_shared = previous and previous.is_head_only and previous.status != "failed"
        has_no_model = previous and previous.metadata and not previous.metadata.needs_model
        if previous and (previous.status == "ready" or is_shared or has_no_model):
            return replace(previous, reason=reason)
        return DeployedVersion(name, "failed" if reason else "loading", None, reason)
    try:
        metadata = VersionMetadata.model_validate(holder["deployment_config"]["user_config"])
    except ValueError:
        return DeployedVersion(name, "failed", None, "Its entry overrides the card deployment.")
    if metadata.name != name:
        return DeployedVersion(name, "failed", metadata, f"Name its entry {metadata.name}.")
    if (deployment := app["deployments"].get(name)) is None:
        return DeployedVersion(name, "loading", metadata)
    status, reason, replica_ids = parse_deployment(deployment, reason)
    return DeployedVersion(name, status, metadata, reason, replica_ids)


def _get_placement_error(deployment: dict[str, Any]) -> str:
    required_gpus, replicas = deployment["required_resources"].get("GPU", 0), deployment["replicas"]
    timed_out = all(
        not replica.get("node_id") and time.time() - replica["start_time_s"] > _PLACEMENT_TIMEOUT_S
        for replica in replicas
    )
    if required_gpus and replicas and timed_out and not has_pending_nodes():
        free_gpus = ray.available_resources().get("GPU", 0)
        return (
            f"It cannot be placed: a replica needs {required_gpus:g} of one GPU, and the cluster "
            f"has {free_gpus:g} free in total. Add a GPU, remove another version, or set `gpus: 0`."
        )
    return ""
