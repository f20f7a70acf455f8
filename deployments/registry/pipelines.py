"""The ingress's copy of each version's `Pipeline`, which holds its encoder heads."""

import asyncio

from compass.errors import Unavailable
from compass.runtime.pipeline import Pipeline
from compass.versions.version import find_version
from deployments.messages import VersionId
from deployments.ray_internals import fetch_init_args
from deployments.registry.status import DeployedVersion, Versions


class PipelineCache:
    def __init__(self) -> None:
        self._pipelines: dict[VersionId, Pipeline] = {}
        self._fetch_tasks: dict[VersionId, asyncio.Task[Pipeline | None]] = {}

    def update_versions(self, versions: Versions) -> None:
        """Prefetch, so that no request depends on Serve's controller."""
        current = {v.version_id: v for v in versions.values() if v.metadata}
        self._pipelines = {key: value for key, value in self._pipelines.items() if key in current}
        for version_id, version in current.items():
            if version.status == "ready" and version_id not in self._pipelines:
                self._start_load(version)

    async def get_pipeline(self, version: DeployedVersion) -> Pipeline:
        if version.version_id not in self._pipelines and (task := self._start_load(version)):
            if pipeline := await asyncio.shield(task):
                return pipeline
            raise Unavailable(f"The heads of {version.name} could not be fetched.")
        return self._pipelines[version.version_id]

    def _start_load(self, version: DeployedVersion) -> asyncio.Task[Pipeline | None] | None:
        """Return None if the version's metadata is enough."""
        metadata, version_id = version.metadata, version.version_id
        if not (metadata and (metadata.encoder_key or metadata.fallback)):
            self._pipelines[version_id] = Pipeline(version.name, metadata.tuned if metadata else ())
            return None
        if version_id not in self._fetch_tasks:
            self._fetch_tasks[version_id] = asyncio.create_task(self._fetch_pipeline(version_id))
        return self._fetch_tasks[version_id]

    async def _fetch_pipeline(self, version_id: VersionId) -> Pipeline | None:
        def load_pipeline() -> Pipeline:
            return Pipeline.from_version(find_version(fetch_init_args(version_id.name)[0]))

        try:
            pipeline = await asyncio.to_thread(load_pipeline)
        except Exception:  # the entry has been removed, or the controller is unavailable
            return None
        finally:
            del self._fetch_tasks[version_id]
        if pipeline.version and pipeline.version.digest == version_id.digest:
            self._pipelines[version_id] = pipeline  # otherwise its entry has just changed
        return pipeline
