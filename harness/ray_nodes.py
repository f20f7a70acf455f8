"""A Ray cluster without Serve, whose nodes are all on this machine, on loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.cluster import find_free_port, kill_process_tree


@dataclass
class RayNodes:
    address: str
    env: dict
    """For a driver."""
    process: subprocess.Popen

    def list_processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def start_ray_nodes(cpu_counts):
    """The nodes inherit this process's environment, and can import `harness` and `tests`."""
    directory = tempfile.mkdtemp(prefix="compass", dir="/tmp")  # socket paths must be short
    env = os.environ | dict.fromkeys(("RAY_TMPDIR", "TMPDIR"), directory)
    env |= {"RAY_AUTH_MODE": "token", "PYTHONPATH": str(Path(__file__).parents[1])}
    env["RAY_worker_niceness"] = "0"  # the default of 15 starves workers on a busy machine
    env.pop("RAY_ADDRESS", None)
    command = [sys.executable, "-m", "harness.ray_nodes", *map(str, cpu_counts)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, env=env, **pipes)
    try:
        address = next(line.strip() for line in process.stdout if line.startswith("127.0.0.1:"))
        yield RayNodes(address, env, process)
    finally:
        kill_process_tree(process)
        shutil.rmtree(directory, ignore_errors=True)


def main():
    from deployments.environment import confine_to_loopback

    confine_to_loopback()
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray.cluster_utils import Cluster

    ensure_token_if_auth_enabled(create_token_if_missing=True)
    cluster = Cluster()
    for cpu_count in map(int, sys.argv[1:]):
        node = {"num_cpus": cpu_count, "num_gpus": 0, "object_store_memory": 2**29}
        cluster.add_node(**node, include_dashboard=False, dashboard_port=find_free_port())
    print(cluster.address, flush=True)
    sys.stdin.read()  # ends if the parent dies


if __name__ == "__main__":
    main()
