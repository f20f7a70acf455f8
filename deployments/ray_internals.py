"""Calls to Ray's private API, and parsing of its error messages.

They pin Ray to one minor release, as do `patches.py`, a field that `replica/router.py` sets, and
the log patterns in `launcher/command.py`. The tests with a real cluster exercise each.
"""

import contextvars
import json
import re
from typing import Any

import ray
from ray import serve
from ray.experimental import internal_kv

_EXCEPTION_PREFIX = re.compile(r"^[\w.]+(?:Error|Exception|Unavailable|UnknownModel): ", re.M)
_PYDANTIC_DETAILS = re.compile(r"\[type=.*|For further information.*")
_MAX_REASON_CHARS = 600


def start_serve(config_file: str) -> None:
    """Run `serve run --non-blocking` in this process."""
    from ray.serve.scripts import run

    run.main([config_file, "--non-blocking"], standalone_mode=False)


def fetch_serve_details() -> dict[str, Any]:
    """Return the data that `serve.status()` summarizes. This call blocks."""
    return serve.context._get_global_client().get_serve_details()


def fetch_init_args(name: str) -> tuple[Any, ...]:
    """Return the constructor arguments of version `name`'s replicas. This call blocks."""
    deployment_info, _ = serve.context._get_global_client().get_deployment_info(name, name)
    return tuple(deployment_info.replica_config.init_args)


def create_handle(deployment: str, application: str, method: str) -> Any:
    """Return a handle, without the blocking check that the deployment exists."""
    handle = serve.get_deployment_handle(deployment, application, _check_exists=False)
    options = dict.fromkeys(("request_serialization", "response_serialization"), "pickle")
    return handle.options(method_name=method, **options)


def start_call(handle: Any, *args: Any) -> Any:
    """Use a new context: calls in a request's context share an id, and the router keeps one."""
    return contextvars.Context().run(handle.remote, *args)


def delete_removed_application(name: str) -> None:
    """The check runs in the controller, so that it cannot race with a deploy that restores it."""

    def delete_if_removed(controller: Any) -> None:
        if name not in controller.get_app_configs():
            controller.delete_apps([name])

    serve.context._get_global_client()._controller.__ray_call__.remote(delete_if_removed)


def get_cluster_value(key: str) -> Any:
    """Return the JSON value of `key` in the cluster's key-value store, or None."""
    return json.loads(internal_kv._internal_kv_get(f"compass/{key}") or "null")


def set_cluster_value(key: str, value: Any) -> None:
    internal_kv._internal_kv_put(f"compass/{key}", json.dumps(value))


def has_pending_nodes() -> bool:
    """Return whether the autoscaler, v1 or v2, is starting a node."""
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return bool(status.pending_nodes or status.pending_launches)
    status = json.loads(internal_kv._internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}")
    report = status.get("autoscaler_report") or {}
    return bool(report.get("pending_nodes") or report.get("pending_launches"))


def has_failed(deployment: dict[str, Any]) -> bool:
    return deployment["status"] == "DEPLOY_FAILED" or "times in a row" in deployment["message"]


def get_failure_reason(app: dict[str, Any]) -> str:
    """Return why `app` failed to build or its replicas failed to start, or an empty string."""
    failed = list(filter(has_failed, app["deployments"].values()))
    if not failed and app["status"] != "DEPLOY_FAILED":
        return ""
    # The message is a traceback, whose last exception is the reason.
    reason = _EXCEPTION_PREFIX.split(failed[0]["message"] if failed else app["message"])[-1]
    return " ".join(_PYDANTIC_DETAILS.sub("", reason).split())[:_MAX_REASON_CHARS]
