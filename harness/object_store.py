"""A real S3-compatible server on loopback: SeaweedFS, whose program is `weed`."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
from pyarrow.fs import S3FileSystem

from harness.cluster import find_free_port, kill_process_tree, wait_until

BUCKET = "compass-test"
_ACCESS_KEY, _SECRET_KEY, _REGION = "test-access-key", "test-secret-key", "us-east-1"
_SERVICES = ("master", "volume", "filer", "s3")


def find_weed():
    """`.ci/run` installs it in `.seaweedfs`."""
    return shutil.which("weed") or shutil.which(Path(__file__).parents[1] / ".seaweedfs/bin/weed")


@contextmanager
def start_object_store():
    """Yield the environment of a client. With it, a client contacts no metadata address."""
    ports = set()
    while len(ports) < 2 * len(_SERVICES):
        ports.add(find_free_port())
    flags = {f"{s}.{name}": ports.pop() for s in _SERVICES for name in ("port", "port.grpc")}
    endpoint = f"http://127.0.0.1:{flags['s3.port']}"
    env = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_REGION": _REGION,
        "AWS_DEFAULT_REGION": _REGION,
        "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    assert os.environ.get("AWS_EC2_METADATA_DISABLED") == "true"
    with tempfile.TemporaryDirectory(prefix="weed", dir="/tmp") as directory:
        credentials = [{"accessKey": _ACCESS_KEY, "secretKey": _SECRET_KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (config := Path(directory, "s3.json")).write_text(json.dumps({"identities": [identity]}))
        flags |= dict.fromkeys(("ip", "ip.bind", "s3.ip.bind", "metricsIp"), "127.0.0.1") | {
            "dir": directory,
            "s3": "true",
            "s3.config": config,
            "s3.port.iceberg": 0,
            "s3.localSocket": f"{directory}/s3.sock",
            "filer.localSocket": f"{directory}/filer.sock",
            "master.telemetry": "false",
            "master.telemetry.url": "http://127.0.0.1:9/",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
        }
        command = [find_weed(), "server", *(f"-{name}={value}" for name, value in flags.items())]
        with (log_path := Path(directory, "output.log")).open("w") as log:
            options = {"cwd": directory, "env": os.environ | env, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, **options)

        def is_listening():
            assert process.poll() is None, log_path.read_text()[-3000:]
            return httpx.get(endpoint, trust_env=False) is not None

        try:
            wait_until(is_listening, 120, "SeaweedFS", interval_s=0.1)
            client = S3FileSystem(
                access_key=_ACCESS_KEY,
                secret_key=_SECRET_KEY,
                region=_REGION,
                endpoint_override=endpoint,
                allow_bucket_creation=True,
            )
            client.create_dir(BUCKET)
            for connection in psutil.Process(process.pid).net_connections():
                addresses = filter(None, (connection.laddr, connection.raddr))
                assert all(address.ip.endswith("127.0.0.1") for address in addresses), connection
            yield env
        finally:
            kill_process_tree(process)
