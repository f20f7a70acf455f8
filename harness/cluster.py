"""A real server in a dedicated Ray cluster, for tests and benchmarks."""

import os
import random
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import yaml

from compass.errors import Unavailable
from compass.versions.hub import download_checkpoint
from compass.versions.spec import Source

BIN = Path(sys.executable).parent
TOKEN_FILE = Path.home() / ".ray/auth_token"
PRODUCTION_FILE = Path(__file__).parents[1] / "deployments/ops/production.yaml"
KEY, OTHER_KEY = "test-key-one", "test-key-two"

# Neither Ray nor the kernel allocates these, so one stays free while a cluster starts.
_PORTS = range(20_000, 30_000)

# Ray's start-up and health check timeouts, raised for a machine that runs other tests too.
_TIMEOUT_ENV = {
    "RAY_raylet_start_wait_time_s": "180",
    "RAY_gcs_server_port_wait_time_s": "180",
    "RAY_agent_register_timeout_ms": "180000",
    "RAY_worker_register_timeout_seconds": "180",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "180",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "180",
    "RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S": "180",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}


def create_token_file():
    """Create Ray's token if it is missing, so that two clusters do not race to create it."""
    TOKEN_FILE.parent.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        TOKEN_FILE.touch(mode=0o600, exist_ok=False)
        TOKEN_FILE.write_text(secrets.token_hex(32))


def find_free_port():
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"No free port in {_PORTS}.")


def apply_production_flags(config):
    production_config = yaml.safe_load(PRODUCTION_FILE.read_text())
    return config | {"controller_options": production_config["controller_options"]}


def wait_until(condition, timeout_s=600, description="the condition", interval_s=0.25):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if result := condition():
                return result
        time.sleep(interval_s)
    raise TimeoutError(f"Exceeded {timeout_s=} while waiting for {description}.")


@dataclass
class Server:
    url: str
    key: str
    process: subprocess.Popen
    directory: Path
    config: dict
    env: dict

    def __post_init__(self):
        headers = {"authorization": f"Bearer {self.key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=150, trust_env=False)

    def post_request(self, state, questions, model=None, **options):
        body = {"state": state, "questions": questions} | ({"model": model} if model else {})
        return self.http.post("/v1/systemone", json=body, **options)

    def list_models(self):
        response = self.http.get("/v1/models")
        models = response.json()["models"] if response.status_code == 200 else []
        return {model["name"]: model for model in models}

    def wait_for_model(self, model, **expected_fields):
        def has_expected_fields():
            assert self.process.poll() is None, self.read_log()
            fields = self.list_models().get(model, {})
            assert fields.get("x_status") != "failed", fields
            return expected_fields.items() <= fields.items()

        wait_until(has_expected_fields, description=f"{model} with {expected_fields}")

    def read_log(self):
        return (self.directory / "output.log").read_text()

    def wait_for_log(self, pattern):
        def search_log():
            has_exited = self.process.poll() is not None
            match = re.search(pattern, self.read_log())
            assert match or not has_exited, f"the server exited without logging {pattern!r}"
            return match

        return wait_until(search_log, description=f"{pattern!r} in the log")

    def list_processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def dashboard_url(self):
        return "http://" + self.wait_for_log(r"dashboard (?:is )?at.*?(127\.0\.0\.1:\d+)")[1]

    def fetch_details(self):
        """Return the Serve controller's details, through the dashboard."""
        url = f"{self.dashboard_url}/api/serve/applications/"
        headers = {"authorization": f"Bearer {TOKEN_FILE.read_text().strip()}"}
        return httpx.get(url, headers=headers, timeout=60, trust_env=False).json()

    def list_replicas(self, version):
        deployment = self.fetch_details()["applications"][version]["deployments"][version]
        return [replica for replica in deployment["replicas"] if replica["state"] == "RUNNING"]

    def deploy_config(self, config):
        self.config = config | {"http_options": self.config["http_options"]}
        (config_file := self.directory / "config.yaml").write_text(yaml.safe_dump(self.config))
        command = _wrap_command([BIN / "serve", "deploy", config_file, "-a", self.dashboard_url])
        subprocess.run(command, env=self.env, check=True, capture_output=True)


def _wrap_command(command):
    return [sys.executable, "-m", "deployments.environment", *map(str, command)]


def _prefetch_checkpoints(config):
    """A replica that downloads its weights stays connected to the hub, and loads slowly.

    A test would then behave differently on its first run on a machine.
    """
    for application in config["applications"]:
        spec = application.get("args", {}).get("version")
        if isinstance(spec, dict) and spec.get("revision"):
            with suppress(Unavailable):  # the server reports the reason
                source = Source(checkpoint=spec["checkpoint"], revision=spec["revision"])
                download_checkpoint(source)


@contextmanager
def start_server(config, command=(BIN / "serve", "run"), host="127.0.0.1", **env_overrides):
    """Run `command CONFIG` on a free loopback port, and kill its process tree on exit."""
    _prefetch_checkpoints(config)
    # Not one of pytest's directories, because the paths of Ray's sockets must be short.
    directory, port = Path(tempfile.mkdtemp(prefix="compass", dir="/tmp")), find_free_port()
    config = config | {"http_options": {"host": host, "port": port}}
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    env = _TIMEOUT_ENV | dict(os.environ) | dict.fromkeys(("RAY_TMPDIR", "TMPDIR"), str(directory))
    env |= {"RAY_ADDRESS": None, "COMPASS_API_KEYS": f"{KEY},{OTHER_KEY}", **env_overrides}
    env = {name: value for name, value in env.items() if value is not None}
    command = _wrap_command([*command, directory / "config.yaml"])
    with (directory / "output.log").open("w") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)
    server = Server(f"http://{host}:{port}", KEY, process, directory, config, env)
    try:
        yield server
    except BaseException:
        print(server.read_log()[-6000:])
        raise
    finally:
        kill_process_tree(process)
        shutil.rmtree(directory, ignore_errors=True)


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
