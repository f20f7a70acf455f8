"""Bulk work through a server's batch route against the same work in process.

    python -m benchmarks.batch_route TUNED_DIRECTORY TABLE.csv [--column text] [--rows 3000]

It asks the version's tuned questions about each row. With an encoder head, the target is a ratio of
at most 1.5. It also gives each process's CPU time, and the latency of single requests during a run.
"""

import csv
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import psutil
import typer

from compass import Compass
from deployments.launcher.default_config import build_serve_config
from harness import cluster

WARMUP_ROW_COUNT = 500
SINGLE_INTERVAL_S = 0.1


def get_cpu_seconds(server):
    """Return the CPU time so far of this process and of each kind of the server's processes."""
    seconds = Counter({"caller": time.process_time()})
    for process in server.list_processes() if server else ():
        with suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline()).lower()
            kind = next((k for k in (":ingress", ":encoder", ":proxy") if k in title), ":other")
            seconds[kind[1:]] += sum(process.cpu_times()[:2])
    return seconds


def measure_seconds(label, compass, states, questions, repeat_count, server=None):
    """Print the rate and the CPU time for each state, and return the median duration."""
    compass.decide_many(states[:WARMUP_ROW_COUNT], questions)
    cpu_before, durations_s = get_cpu_seconds(server), []
    for _ in range(repeat_count):
        started_at = time.perf_counter()
        compass.decide_many(states, questions)
        durations_s.append(time.perf_counter() - started_at)
    cpu_ms = {
        kind: 1000 * seconds / repeat_count / len(states)
        for kind, seconds in (get_cpu_seconds(server) - cpu_before).items()
    }
    print(
        f"{label}: {len(states) / median(durations_s):.0f} states a second. CPU for each: "
        f"{sum(cpu_ms.values()):.2f} ms ({', '.join(f'{k} {v:.2f}' for k, v in cpu_ms.items())}).",
        flush=True,
    )
    return median(durations_s)


def measure_single_requests(server, compass, states, questions):
    def measure_latency_ms():
        time.sleep(SINGLE_INTERVAL_S)
        started_at = time.perf_counter()
        server.post_request(states[0], questions).raise_for_status()
        return 1000 * (time.perf_counter() - started_at)

    idle_ms, loaded_ms = [measure_latency_ms() for _ in range(20)], []
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(compass.decide_many, states, questions)
        while not (loaded_ms and future.done()):
            loaded_ms.append(measure_latency_ms())
        future.result()
    print(
        f"A single request: median {median(idle_ms):.0f} ms on an idle server. Of {len(loaded_ms)} "
        f"during bulk work: median {median(loaded_ms):.0f} ms, maximum {max(loaded_ms):.0f} ms."
    )


def main(tuned: Path, table: Path, column: str = "text", rows: int = 3000, repeats: int = 3):
    with table.open(newline="") as file:
        states = list(islice(cycle(row[column] for row in csv.DictReader(file)), rows))
    local = Compass(tuned)
    questions = {entry.id: entry.question.model_dump() for entry in local.tuned}
    local_s = measure_seconds("In process", local, states, questions, repeats)
    versions = {local.name: {"version": str(tuned.resolve())}}
    config = build_serve_config(versions, aliases={"compass-latest": local.name})
    with cluster.start_server(config) as server:
        server.wait_for_model(local.name, x_status="ready")
        remote = Compass(local.name, url=server.url, key=server.key)
        remote_s = measure_seconds("Through a server", remote, states, questions, repeats, server)
        print(f"A server takes {remote_s / local_s:.2f} times as long.", flush=True)
        measure_single_requests(server, remote, states, questions)


if __name__ == "__main__":
    typer.run(main)
