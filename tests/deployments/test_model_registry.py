"""Alias resolution during a deploy."""

import asyncio
from unittest.mock import Mock

import pytest

from compass.errors import Unavailable
from deployments import ray_internals
from deployments.registry import model_registry as module
from deployments.registry.status import DeployedVersion


def test_a_request_waits_if_a_rollback_removes_a_version_before_moving_its_alias(monkeypatch):
    versions = {name: DeployedVersion(name, "ready") for name in ("old", "new")}
    monkeypatch.setattr(module, "parse_versions", lambda *_: dict(versions))
    monkeypatch.setattr(ray_internals, "fetch_serve_details", lambda: {"applications": {}})
    monkeypatch.setattr(module, "_POLL_INTERVAL_S", 0.01)
    for name in ("get_cluster_value", "set_cluster_value"):
        monkeypatch.setattr(ray_internals, name, lambda *_: None)
    monkeypatch.setattr(module, "Gauge", Mock())

    async def run_scenario():
        registry = module.ModelRegistry({"applications": {}})
        registry.configure_aliases({"compass-latest": "new"})
        del versions["new"]
        await registry.refreshed.wait()
        waiting = asyncio.create_task(registry.wait_until_ready("compass-latest"))
        await registry.refreshed.wait()
        registry.configure_aliases({"compass-latest": "old"})
        assert (await waiting).name == "old"

        monkeypatch.setattr(module, "_PROPAGATION_TIMEOUT_S", 0)
        registry.configure_aliases({"compass-latest": "old", "typo": "nowhere"})
        with pytest.raises(Unavailable, match="it has no entry"):
            await registry.wait_until_ready("typo")

    asyncio.run(run_scenario())
