"""Puts the Grafana dashboard's queries to a real Prometheus, with the config that Compass ships."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from harness.cluster import TOKEN_FILE, find_free_port, kill_process_tree, wait_until

_OPS = Path(__file__).parents[1] / "deployments/ops"
_CASCADE_METRIC = re.compile("compass_(learning|cleared|escalated)_")

requires_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")


def list_dashboard_queries(*, of_cascades):
    panels = json.loads((_OPS / "grafana.json").read_text())["panels"]
    queries = {t["expr"].replace("$__rate_interval", "1m") for p in panels for t in p["targets"]}
    return {query for query in queries if bool(_CASCADE_METRIC.search(query)) == of_cascades}


def wait_for_queries(server, directory, queries, send_requests, is_expected):
    """Wait until each query has returned a series for which `is_expected(labels, value)`."""
    config = yaml.safe_load((_OPS / "prometheus.yml").read_text())
    [job] = config["scrape_configs"]
    config["global"]["scrape_interval"] = "2s"
    job["authorization"]["credentials_file"] = str(TOKEN_FILE)
    files = job["file_sd_configs"][0]["files"]
    files[0] = files[0].replace("/tmp", str(server.directory), 1)
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    address, pending_queries = f"127.0.0.1:{find_free_port()}", set(queries)

    def have_all_queries_returned():
        send_requests()
        for query in list(pending_queries):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
            series = reply.json()["data"]["result"] if reply.is_success else []
            if any(is_expected(s["metric"], float(s["value"][1])) for s in series):
                pending_queries.remove(query)
        return not pending_queries

    options = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    process = subprocess.Popen(["prometheus", *options], cwd=directory, stderr=subprocess.DEVNULL)
    try:
        wait_until(have_all_queries_returned, 180, pending_queries, interval_s=2)
    finally:
        kill_process_tree(process)
