"""The ingress's view of the deployed versions and their aliases, polled from Serve."""

import asyncio
import logging
import reprlib
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ray.serve.metrics import Gauge

from compass.contract.request import LATEST, is_hosted_model
from compass.errors import Unavailable, UnknownModel
from compass.versions.spec import sort_newest_first
from deployments import ray_internals
from deployments.messages import RuntimeInfo
from deployments.registry.bases import BaseResolver, LoadResults
from deployments.registry.dependencies import resolve_dependencies
from deployments.registry.encoders import EncoderHost, EncoderPool, parse_hosts
from deployments.registry.learner import LearnerEntry, parse_learner
from deployments.registry.pipelines import PipelineCache
from deployments.registry.status import DeployedVersion, Versions, parse_versions

logger = logging.getLogger("ray.serve")

_POLL_INTERVAL_S = 1.0
_PROPAGATION_TIMEOUT_S = 15.0
_GAUGE_TAGS = ("model", *RuntimeInfo._fields)


class ModelRegistry:
    def __init__(self, details: dict[str, Any]) -> None:
        # Stored in the cluster, so that a new replica of the ingress does not move an alias early.
        self.aliases: dict[str, str] = ray_internals.get_cluster_value("aliases") or {}
        """An alias with several candidates is absent until their applications are built."""
        self._deployed = parse_versions(details, {})
        """As the Serve controller reports them. `versions` adds each one's base."""
        self._resolver = BaseResolver(self._load_on_replicas, self._refresh_versions)
        for name in self._deployed.keys() & self.aliases.values():
            self._resolver.mark_loaded(self._deployed[name])
        self._alias_config: Mapping[str, str | list[str]] = {}
        self.learner = parse_learner(details)
        self._handles: dict[str, Any] = {}
        self._scale_up_calls: dict[str, Any] = {}
        self._gauge = Gauge("compass_version_info", "1 for each runtime in use.", _GAUGE_TAGS)
        self._gauge_series: set[tuple[str, str, str, str]] = set()
        self._changed_at = time.monotonic()
        self.refreshed = asyncio.Event()
        self.encoders, self.pipelines = EncoderPool(details, self.refreshed), PipelineCache()
        self._requested_names: set[str] = set()
        """The versions with no model of their own that are no longer on demand."""
        self.versions = self._resolve_versions()
        self._loss_futures: dict[str, asyncio.Future[None]] = defaultdict(asyncio.Future)
        self._poll_task = asyncio.create_task(self._poll_controller())

    def configure_aliases(self, aliases: Mapping[str, str | list[str]]) -> None:
        self._alias_config, self._changed_at = aliases, time.monotonic()
        self.aliases = {alias: name for alias, name in self.aliases.items() if alias in aliases}
        self._update_aliases()

    def is_latest(self, model: str) -> bool:
        return model == LATEST or (is_hosted_model(model) and model not in self._alias_config)

    @property
    def remote_teacher_name(self) -> str | None:
        """Set if another server stands in for the latest version, which is then not loaded."""
        return self.learner.teacher_name if self.learner and self.learner.teacher_url else None

    def resolve_name(self, model: str) -> str | None:
        """Return the pinned name for `model`, or None while its alias is unresolved."""
        if self.is_latest(model):
            return self.remote_teacher_name or self.aliases.get(LATEST)
        if model in self._alias_config:
            return self.aliases.get(model)
        if model not in self.versions:
            names = ", ".join([*self._alias_config, *sort_newest_first(self.versions)])
            raise UnknownModel(f"Unknown model {reprlib.repr(model)}. This server has {names}.")
        return model

    def get_version(self, model: str) -> DeployedVersion | None:
        if (name := self.resolve_name(model)) is None:
            return None
        if self.remote_teacher_name and self.is_latest(model):
            return DeployedVersion(name, "ready")
        if version := self.versions.get(name):
            return version
        # One deploy changes applications and aliases, and either update may arrive first.
        if time.monotonic() - self._changed_at < _PROPAGATION_TIMEOUT_S:
            return DeployedVersion(name, "loading")
        return DeployedVersion(name, "failed", reason="An alias targets it, but it has no entry.")

    async def wait_until_ready(self, model: str) -> DeployedVersion:
        """Wait for `model` to load, scaling it from zero if it is on demand."""
        while True:
            if version := self.get_version(model):
                if version.status == "ready":
                    return version
                if version.status == "failed":
                    raise self.build_unavailable_error(version)
                self._scale_from_zero(version)
            await self.refreshed.wait()

    def build_unavailable_error(self, version: DeployedVersion) -> Unavailable:
        names = [v.name for v in self.versions.values() if v.status in ("ready", "on_demand")]
        return Unavailable(
            f"{version.name} is not available. {version.reason or 'It is still loading.'} "
            f"Available versions: {', '.join(sort_newest_first(names)) or 'none'}."
        )

    def get_loss_future(self, version: DeployedVersion) -> asyncio.Future[None]:
        """It completes when `version`'s deployment fails or is deleted, after which calls hang."""
        return self._loss_futures[version.deployment_name]

    def call_replica(
        self, version: DeployedVersion, method: str, *args: Any, session_id: str = ""
    ) -> Any:
        """Start a call to a replica that serves `version`. Only the caller can cancel it."""
        if (handle := self._handles.get(name := version.deployment_name)) is None:
            handle = self._handles[name] = ray_internals.create_handle(name, name, "score_shard")
        if session_id or method != "score_shard":  # `options` is slow
            handle = handle.options(method_name=method, session_id=session_id)
        return ray_internals.start_call(handle, *args)

    async def _load_on_replicas(self, version: DeployedVersion) -> LoadResults:
        calls = [
            self.call_replica(version, "load_version", version.head_only_id, session_id=f"all/{i}")
            for i in range(version.replica_count)
        ]
        try:
            return [await call for call in calls]
        except asyncio.CancelledError:
            for call in calls:
                call.cancel()
            raise

    async def _poll_controller(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            try:
                self._deployed, hosts, learner = await asyncio.to_thread(self._fetch_deployments)
                self.learner = learner
                self.encoders.update_hosts(hosts)
                self._refresh_versions()
                self._delete_unused_applications()
                self._update_gauge()
            except Exception:  # replicas keep serving while the controller is unavailable
                logger.exception("Failed to read the versions' status")

    def _fetch_deployments(self) -> tuple[Versions, dict[str, EncoderHost], LearnerEntry | None]:
        details = ray_internals.fetch_serve_details()
        hosts = parse_hosts(details, self.encoders.hosts)
        return parse_versions(details, self._deployed), hosts, parse_learner(details)

    def _resolve_versions(self) -> Versions:
        versions = dict(self._resolver.resolve_versions(self._deployed))
        for name, version in versions.items():
            if (
                (metadata := version.metadata)
                and not metadata.needs_model
                and metadata.name == name
            ):
                is_idle = metadata.on_demand and name not in self._requested_names
                versions[name] = DeployedVersion(
                    name, "on_demand" if is_idle else "ready", metadata
                )
        resolved = resolve_dependencies(versions, self.encoders, self._scale_from_zero)
        self.pipelines.update_versions(resolved)
        return resolved

    def _refresh_versions(self) -> None:
        previous, self.versions = self.versions, self._resolve_versions()
        if previous.keys() != self.versions.keys():
            self._changed_at = time.monotonic()
        statuses = {name: version.status for name, version in self._deployed.items()}
        for name in [n for n in self._loss_futures if statuses.get(n, "failed") == "failed"]:
            self._loss_futures.pop(name).set_result(None)
        for name in list(self._scale_up_calls):
            if statuses.get(name) not in ("on_demand", "loading"):
                self._scale_up_calls.pop(name).cancel()
        self._handles = {name: handle for name, handle in self._handles.items() if name in statuses}
        for version in self.versions.values():
            if version.next_base:
                self._scale_from_zero(self._deployed[version.next_base])
            elif version.metadata and version.is_head_only and not version.metadata.on_demand:
                self._scale_from_zero(version)  # its `min_replicas` is 0
        self._update_aliases()
        self.refreshed.set()
        self.refreshed.clear()

    def _delete_unused_applications(self) -> None:
        if any(version.is_building for version in self.versions.values()):
            return  # it may be a head-only version that needs a removed base
        bases = {version.base for version in self.versions.values()}
        started = (v.metadata for v in self.versions.values() if v.status != "on_demand")
        keys = {m.encoder_key for m in started if m and m.encoder_key}
        if self.learner and (host := self.encoders.hosts.get(self.learner.application)):
            keys.add(host.key)
        bases |= self.encoders.list_applications(keys)
        for name, version in self._deployed.items():
            if version.is_removed and name not in bases:
                ray_internals.delete_removed_application(name)

    def _update_gauge(self) -> None:
        series = {(v.name, *runtime) for v in self.versions.values() for runtime in v.runtimes}
        for tags in self._gauge_series | series:
            self._gauge.set(int(tags in series), dict(zip(_GAUGE_TAGS, tags, strict=True)))
        self._gauge_series = series

    def _update_aliases(self) -> None:
        for alias, targets in self._alias_config.items():
            if alias == LATEST and self.remote_teacher_name:
                self.aliases.pop(alias, None)
                continue
            if alias == LATEST and self.learner and self.learner.teacher_name:
                targets = self.learner.teacher_name
            name = self._select_target([targets] if isinstance(targets, str) else targets)
            if name is None:
                continue
            if target := self.versions.get(name):
                self._scale_from_zero(target)
            # An alias leaves a ready version only for another that is ready.
            must_wait = self._is_ready(self.aliases.get(alias, "")) and not self._is_ready(name)
            if self.aliases.get(alias) != name and not must_wait:
                self.aliases[alias] = name
                ray_internals.set_cluster_value("aliases", self.aliases)
                logger.info("%s is %s", alias, name)

    def _is_ready(self, name: str) -> bool:
        return name in self.versions and self.versions[name].status == "ready"

    def _select_target(self, candidates: list[str]) -> str | None:
        """Select by hardware alone: a load failure never causes a fallback to the next one."""
        for name in candidates[:-1]:
            if (version := self.versions.get(name)) is None:
                continue
            if version.is_building:
                return None
            if version.metadata is None or version.metadata.on_gpu:
                return name
        return candidates[-1]

    def _scale_from_zero(self, version: DeployedVersion) -> None:
        if version.metadata and not version.metadata.needs_model:
            self._requested_names.add(version.name)
        elif version.status == "on_demand" and version.deployment_name not in self._scale_up_calls:
            call = self.call_replica(version, "trigger_scale_up")
            self._scale_up_calls[version.deployment_name] = call
