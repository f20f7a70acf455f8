"""Makes a version's status depend on its sentence encoder and its local fallback."""

from collections.abc import Callable
from dataclasses import replace

from deployments.registry.encoders import EncoderPool
from deployments.registry.status import DeployedVersion, Status, Versions


def resolve_dependencies(
    versions: Versions, encoders: EncoderPool, scale_from_zero: Callable[[DeployedVersion], None]
) -> Versions:
    """Start what each version needs, unless it is still on demand."""
    resolved = dict(versions)
    # A fallback is never a cascade, so its status is final before any cascade's is computed.
    for version in sorted(
        versions.values(), key=lambda v: bool(v.metadata and v.metadata.fallback)
    ):
        if not (metadata := version.metadata) or version.status in ("on_demand", "failed"):
            continue
        dependencies: list[tuple[Status, str]] = []
        if metadata.encoder_key:
            host = encoders.start_host(metadata.encoder_key)
            dependencies.append((host.status, host.reason) if host else ("loading", ""))
        if (expected := metadata.fallback) and expected.digest:
            if fallback := resolved.get(expected.name):
                scale_from_zero(fallback)
            dependencies.append(_get_fallback_status(expected.name, expected.digest, fallback))
        if reasons := [reason for status, reason in dependencies if status == "failed"]:
            resolved[version.name] = replace(version, status="failed", reason=reasons[0])
        elif any(status != "ready" for status, _ in dependencies):
            resolved[version.name] = replace(version, status="loading")
    return resolved


def _get_fallback_status(
    name: str, digest: str, fallback: DeployedVersion | None
) -> tuple[Status, str]:
    if fallback is None:
        return "failed", f"Its fallback {name} has no entry. Add one."
    if fallback.metadata and fallback.metadata.digest != digest:
        return "failed", f"The entry {name} is not the fallback that it was tuned with."
    return fallback.status, f"Its fallback {name} is not available. {fallback.reason}"
