"""The Serve config that `compass serve` runs when it is given no file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compass.contract.request import LATEST
from compass.versions.version import LATEST_CANDIDATES, find_version, list_catalogue
from deployments.config import INGRESS_BUILDER, LEARNER_BUILDER, VERSION_BUILDER
from deployments.environment import WORKER_ENV

# The shipped configs set the same variables, and serve_config.yaml explains them.
CONTROLLER_ENV = {
    **WORKER_ENV,
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": "134217728",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "deployments.proxy.use_h11",
}


def build_serve_config(versions: Mapping[str, Any], **user_config: Any) -> dict[str, Any]:
    """`versions` maps each version's name to its `args`. `user_config` is the ingress's."""
    ingress = {
        "name": "compass",
        "route_prefix": "/",
        "import_path": INGRESS_BUILDER,
        "deployments": [{"name": "ingress", "user_config": user_config}],
    }
    entries = [build_version_entry(name, args) for name, args in versions.items()]
    return {
        "http_options": {"host": "127.0.0.1", "port": 8000},
        "controller_options": {"runtime_env": {"env_vars": dict(CONTROLLER_ENV)}},
        "applications": [ingress, *entries],
    }


def build_version_entry(name: str, args: Mapping[str, Any]) -> dict[str, Any]:
    return {"name": name, "route_prefix": None, "import_path": VERSION_BUILDER, "args": dict(args)}


def build_learner_entry(**args: Any) -> dict[str, Any]:
    return {"name": "learner", "route_prefix": None, "import_path": LEARNER_BUILDER, "args": args}


def resolve_version_args(model: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the `args` of the entry for a name, a directory or a hub id."""
    spec = find_version(model).spec
    has_spec_file = model in list_catalogue() or Path(model, "version.json").exists()
    return spec.name, {"version": model if has_spec_file else spec.model_dump(mode="json")}


def build_catalogue_config() -> dict[str, Any]:
    """Return the equivalent of `serve_config.yaml`, which an installed package lacks."""
    versions = {name: {"version": name, "on_demand": True} for name in list_catalogue()}
    return build_serve_config(versions, aliases={LATEST: list(LATEST_CANDIDATES)})
