"""Builds the response to `GET /v1/models`."""

from compass.contract.listing import FallbackInfo, ModelInfo, ModelList
from compass.deciders.address import ServerAddress
from compass.versions.spec import sort_newest_first
from deployments.config import IngressConfig
from deployments.registry.metadata import FallbackMetadata
from deployments.registry.model_registry import ModelRegistry


def list_models(registry: ModelRegistry, config: IngressConfig) -> ModelList:
    names = [*config.aliases, *sort_newest_first(registry.versions)]
    return ModelList(models=[_describe_model(name, registry, config) for name in names])


def _describe_model(name: str, registry: ModelRegistry, config: IngressConfig) -> ModelInfo:
    info = ModelInfo(name=name, x_status="loading", x_limits=config.limits)
    if (version := registry.get_version(name)) is None:
        return info
    info.x_status, info.x_reason = version.status, version.reason or None
    info.x_replicas, info.x_runs_on = version.replica_count, version.base
    info.x_alias_of = version.name if version.name != name else None
    info.x_aliases = [alias for alias, target in registry.aliases.items() if target == name]
    if version.runtimes:
        # Replicas can differ, as when one of them has fallen back to a slower engine.
        fields = (", ".join(sorted(set(values))) for values in zip(*version.runtimes, strict=True))
        info.x_device, info.x_dtype, info.x_engine = fields
    if metadata := version.metadata:
        info.description, info.release_date = metadata.description, metadata.release_date
        info.x_checkpoint, info.x_revision = metadata.checkpoint, metadata.revision
        info.x_tuned, info.x_encoder = metadata.tuned, metadata.encoder
        info.x_fallback = _describe_fallback(metadata.fallback) if metadata.fallback else None
    return info


def _describe_fallback(fallback: FallbackMetadata) -> FallbackInfo:
    """The entry's URL may hold credentials, which `ServerAddress` does not format."""
    url = fallback.url and str(ServerAddress.from_url(fallback.url, is_default=False))
    return FallbackInfo(name=fallback.name, url=url, error_budget=fallback.error_budget)
