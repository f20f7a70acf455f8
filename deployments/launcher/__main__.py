"""Like `serve run`, but it reports a failed start, exits if Ray dies, and drains before it stops.

It must be started through `deployments.environment`.
"""

import io
import json
import logging
import os
import socket
import sys
import tempfile
import threading
import time
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import ray
import yaml
from pydantic import ValidationError
from ray import serve
from ray.serve.schema import ServeDeploySchema

from compass.contract.request import LATEST
from compass.errors import CompassError, Unavailable, UsageError
from deployments.config import INGRESS_BUILDER, IngressConfig
from deployments.ingress.auth import ApiKeys
from deployments.launcher.default_config import (
    build_catalogue_config,
    build_serve_config,
    resolve_version_args,
)
from deployments.launcher.learning import add_learner, check_learner, has_remote_teacher
from deployments.launcher.supervisor import Supervisor
from deployments.ray_internals import fetch_serve_details, get_failure_reason, start_serve

_ESSENTIAL_PROCESSES = ("raylet", "gcs_server")
_POLL_INTERVAL_S = 0.5
_PROXY_FLUSH_S = 0.5  # for the last responses to pass from the ingress to their clients


def run_server(
    config_file: str | None,
    model: str | None,
    host: str | None,
    port: int | None,
    as_json: bool,
    learner_args: dict[str, Any] | None = None,
) -> None:
    if learner_args and has_remote_teacher(learner_args) and not (config_file or model):
        config = build_serve_config({}, aliases={LATEST: LATEST})  # the teacher overrides it
    else:
        config = _load_config(config_file, model)
    if learner_args:
        add_learner(config, learner_args)
    http_options = config.setdefault("http_options", {})
    host = http_options["host"] = host or http_options.get("host", "127.0.0.1")
    port = http_options["port"] = port or http_options.get("port", 8000)
    ingress = next((a for a in config["applications"] if a["import_path"] == INGRESS_BUILDER), None)
    if ingress is None:
        raise UsageError(f"{config_file} has no application with import_path={INGRESS_BUILDER}.")
    _validate_ingress(ingress)
    ApiKeys(host)
    _check_port(host, port)
    check_learner(config)

    app_name, url = ingress.get("name", "default"), f"http://{host}:{port}"
    with Supervisor(_ESSENTIAL_PROCESSES) as supervisor:
        context = supervisor.start_processes(_start_ray)
        _print_status(f"Ray has started. Logs: {context.address_info['session_dir']}/logs")
        latest = supervisor.supervise_call(lambda: _deploy_config(config, app_name))
        if latest is None:
            return
        dashboard = f"http://{context.dashboard_url}"
        summary = {"url": url, "latest": latest, "dashboard": dashboard}
        line = f"Compass is ready at {url} with {latest}. Ray's dashboard is at {dashboard}."
        print(json.dumps(summary) if as_json else line, flush=True)
        supervisor.supervise_call(threading.Event().wait)
        _print_status("Finishing the requests in flight. Another Ctrl-C or SIGTERM stops at once.")
        if not supervisor.supervise_call(lambda: _drain_ingress(app_name), max_signals=2):
            raise KeyboardInterrupt


def _print_status(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _load_config(config_file: str | None, model: str | None) -> dict[str, Any]:
    if config_file and model:
        raise UsageError("Pass --config or --model, not both.")
    if config_file:
        try:
            config: dict[str, Any] = yaml.safe_load(Path(config_file).read_bytes())
            ServeDeploySchema.model_validate(config)
        except (yaml.YAMLError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise UsageError(f"{config_file} is not a Serve config: {reason}") from None
        return config
    if model is None or model == LATEST:
        return build_catalogue_config()
    name, args = resolve_version_args(model)
    return build_serve_config({name: args}, aliases={LATEST: name})


def _validate_ingress(application: dict[str, Any]) -> None:
    [deployment, *_] = application.get("deployments") or [{}]
    try:
        IngressConfig.model_validate(deployment.get("user_config") or {})
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, ["user_config", *first_error["loc"]]))
        raise UsageError(f"The ingress's {location} is invalid: {first_error['msg']}.") from None


def _check_port(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None


def _start_ray() -> Any:
    try:
        return ray.init(address="local", namespace="serve", logging_level=logging.WARNING)
    except Exception as error:  # Ray raises a bare `Exception` when a start times out
        raise Unavailable(f"Ray could not start. {' '.join(str(error).split())}") from None


def _deploy_config(config: dict[str, Any], app_name: str) -> str:
    """Start Serve, and return the name of the latest version once it is ready."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file, redirect_stdout(io.StringIO()):
        yaml.safe_dump(config, file)
        file.flush()
        start_serve(file.name)
    has_reported_loading = False
    while True:
        time.sleep(_POLL_INTERVAL_S)
        app = fetch_serve_details()["applications"].get(app_name)
        if app and (reason := get_failure_reason(app)):
            raise Unavailable(f"The ingress cannot start. {reason}")
        if not app or app["status"] != "RUNNING":
            continue
        if (latest := serve.get_app_handle(app_name).get_latest.remote().result()) is None:
            continue
        if latest.status == "failed":
            raise Unavailable(f"{latest.name} is not available. {latest.reason}")
        status, reason = serve.get_app_handle(app_name).get_learning_status.remote().result()
        if status == "failed":
            raise Unavailable(f"Learning cannot start. {reason}")
        if latest.status == "ready":
            if status == "ready":
                return str(latest.name)
            continue
        if not has_reported_loading:
            _print_status(f"Loading {latest.name}. The first start also downloads it.")
            has_reported_loading = True


def _drain_ingress(app_name: str) -> bool:
    serve.get_app_handle(app_name).broadcast("drain_requests").results()
    time.sleep(_PROXY_FLUSH_S)
    return True


def main() -> int:
    try:
        run_server(**json.loads(sys.argv[1]))
    except (CompassError, OSError) as error:
        _print_status(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # a normal exit would run Ray's exit hooks, which wait for killed processes
