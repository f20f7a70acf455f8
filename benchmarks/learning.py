"""Learning from live traffic: beside Jevstiller, and with a real local teacher.

    python -m benchmarks.learning stream TABLE.csv QUESTIONS.json --jevstiller PATH [--chart FILE]
    python -m benchmarks.learning rubric TABLE.csv [--teacher compass-1.6.0]

The table has the columns `text` and `intent`. Jevstiller needs an environment of its own:
`pip install 'jevstiller[onnx]' 'tokenizers<1'`.
"""

import asyncio
import csv
import json
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import batched, islice
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import httpx
import numpy as np
import psutil
import typer
from aiohttp import web

from benchmarks.learning_chart import write_chart
from compass.contract.request import validate_request
from compass.contract.response import build_answer
from deployments.launcher.default_config import build_learner_entry, build_serve_config
from harness import cluster, load

RUBRIC = {
    "about_card": {"type": "noul", "instructions": "Is this about a card?"},
    "topic": {
        "type": "choice",
        "instructions": "What is it about?",
        "criteria": {"card": None, "transfer": None, "cash": None, "top_up": None},
    },
    "mood": {"type": "score", "instructions": "How upset?", "criteria": ["Calm", "Angry"]},
}
_POLL_INTERVAL_S = 0.05
app = typer.Typer()


class Outcome(NamedTuple):
    started_at: float
    seconds: float
    is_local: bool
    is_wrong: bool


def read_rows(table, count):
    with table.open(newline="") as file:
        return list(islice(csv.DictReader(file), count))


class Teacher:
    """A loopback server that returns each state's label, and counts its calls."""

    def __init__(self, rows, questions):
        question = validate_request({"state": "", "questions": questions}).questions["intent"]
        keys, self.call_times = [option.key for option in question.options], []
        self._labels = {row["text"]: row["intent"] for row in rows}
        self._responses = {
            key: json.dumps(
                {
                    "model": "jev-1.13.0",
                    "answers": {
                        "intent": build_answer(
                            question, [float(k == key) for k in keys]
                        ).model_dump()
                    },
                    "usage": {"input_tokens": 1, "output_tokens": 0},
                }
            )
            for key in keys
        }

    async def answer_request(self, request):
        self.call_times.append(time.monotonic())
        label = self._labels[(await request.json())["state"]]
        return web.json_response(text=self._responses[label])


@contextmanager
def start_compass(teacher_url, directory):
    config = build_serve_config({}, aliases={"compass-latest": "unused"})
    entry = build_learner_entry(directory=directory, teacher=f"jev-latest@{teacher_url}")
    config["applications"].append(entry)
    with cluster.start_server(cluster.apply_production_flags(config)) as server:
        cluster.wait_until(lambda: server.http.get("/v1/learning").is_success)
        cluster.wait_until(
            lambda: all(
                deployment["status"] == "HEALTHY"
                and any(r["state"] == "RUNNING" for r in deployment["replicas"])
                for deployment in server.fetch_details()["applications"]["learner"][
                    "deployments"
                ].values()
            ),
            interval_s=2,
        )
        yield server


@contextmanager
def start_jevstiller(executable, teacher_url, directory):
    """Its defaults are every interface and TypeSafe's hosted API, so both are overridden."""
    port = cluster.find_free_port()
    options = f"--host 127.0.0.1 --port {port} --upstream {teacher_url} --data-dir {directory}"
    options += " --encoder onnx:Xenova/all-MiniLM-L6-v2 --target-agreement 0.98 --log-level warning"
    env = os.environ | {"HF_HUB_ETAG_TIMEOUT": "600"}
    process = subprocess.Popen([executable, "serve", *options.split()], env=env)
    server = SimpleNamespace(url=f"http://127.0.0.1:{port}", key="benchmark", list_processes=list)
    try:
        cluster.wait_until(lambda: httpx.get(f"{server.url}/readyz", trust_env=False).is_success)
        yield server
    finally:
        cluster.kill_process_tree(process)


async def record_training(server, intervals):
    """Append each interval in which Compass's trainer process used the CPU."""
    for trainer in server.list_processes():
        with suppress(psutil.NoSuchProcess):
            while "Trainer" in " ".join(trainer.cmdline()):
                started_at, cpu_s = time.monotonic(), trainer.cpu_times().user
                await asyncio.sleep(_POLL_INTERVAL_S)
                if trainer.cpu_times().user - cpu_s > _POLL_INTERVAL_S / 4:
                    intervals.append((started_at, time.monotonic()))


async def send_stream(server, teacher, port, rows, questions, rate):
    application = web.Application()
    application.router.add_post("/v1/systemone", teacher.answer_request)
    await (runner := web.AppRunner(application, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    intervals, tasks, started_at = [], [], time.monotonic()
    monitor = asyncio.create_task(record_training(server, intervals))

    async def send_row(session, row):
        body = json.dumps({"model": "jev-latest", "state": row["text"], "questions": questions})
        sent_at, headers = time.monotonic(), {"content-type": "application/json"}
        async with session.post("/v1/systemone", data=body, headers=headers) as response:
            content = await response.read()
        seconds = time.monotonic() - sent_at
        response.raise_for_status()
        is_local = response.headers.get("x-jevstiller-source") == "local"
        is_local |= "x-compass-clears-threshold" in response.headers
        choice = json.loads(content)["answers"]["intent"]["choice"]
        return Outcome(sent_at, seconds, is_local, is_local and choice != row["intent"])

    async with load.open_session(server) as session:
        for index, row in enumerate(rows):
            await asyncio.sleep(started_at + index / rate - time.monotonic())
            tasks.append(asyncio.create_task(send_row(session, row)))
        outcomes = await asyncio.gather(*tasks)
    await asyncio.sleep(2)  # for audits in the background
    monitor.cancel()
    await runner.cleanup()
    return outcomes, intervals


def format_latency(outcomes):
    if not outcomes:
        return "none"
    median, p99 = np.percentile([1000 * outcome.seconds for outcome in outcomes], [50, 99])
    return f"{median:.1f} ms at the median and {p99:.1f} at p99, of {len(outcomes)}"


def print_outcomes(name, outcomes, call_count, intervals):
    local = [outcome for outcome in outcomes if outcome.is_local]
    print(
        f"{name}: {call_count} teacher calls for {len(outcomes)} requests, "
        f"{np.mean([o.is_wrong for o in outcomes]):.2%} differ, first local answer at "
        f"{outcomes.index(local[0]) + 1 if local else None}, coverage of the last 1,000 "
        f"{np.mean([o.is_local for o in outcomes[-1000:]]):.2f}\n  local: {format_latency(local)}"
    )
    if intervals:
        during = {
            o
            for o in local
            if any(a < o.started_at + o.seconds and o.started_at < b for a, b in intervals)
        }
        training_s = sum(end - start for start, end in intervals)
        print(f"  during {training_s:.0f} s of training: {format_latency(during)}")
        print(f"  otherwise: {format_latency(set(local) - during)}", flush=True)


@app.command()
def stream(
    table: Path,
    questions_file: Path,
    jevstiller: Path | None = None,
    chart: Path | None = None,
    row_count: int = 10_000,
    rate: float = 30,
):
    """Send the rows in order through each server in turn, with a teacher that knows the labels."""
    rows, questions = read_rows(table, row_count), json.loads(questions_file.read_text())
    starters, curves = {"Compass": start_compass}, {}
    if jevstiller:
        starters["Jevstiller"] = lambda *arguments: start_jevstiller(jevstiller, *arguments)
    for name, start in starters.items():
        teacher, port = Teacher(rows, questions), cluster.find_free_port()
        with (
            tempfile.TemporaryDirectory() as root,
            start(f"http://127.0.0.1:{port}", f"{root}/data") as server,
        ):
            outcomes, intervals = asyncio.run(
                send_stream(server, teacher, port, rows, questions, rate)
            )
        print_outcomes(name, outcomes, len(teacher.call_times), intervals)
        curves[name] = np.searchsorted(teacher.call_times, [o.started_at for o in outcomes])
    if chart:
        write_chart(curves, chart)


@app.command()
def rubric(
    table: Path,
    teacher: str = "compass-1.6.0",
    threads: int | None = None,
    row_count: int = 1000,
    error_budget: float = 0.05,
):
    """Learn a noul, a choice and a score from a version on the same server."""
    versions = {teacher: {"version": teacher, "threads": threads}}
    config = build_serve_config(versions, aliases={"compass-latest": teacher}, max_wait_s=1000)
    with tempfile.TemporaryDirectory() as root:
        options = {"error_budget": error_budget, "training_niceness": 0}  # the teacher is busy
        entry = build_learner_entry(directory=f"{root}/data", **options)
        config["applications"].append(entry)
        with cluster.start_server(config) as server:
            server.wait_for_model("compass-latest", x_status="ready")
            cluster.wait_until(lambda: server.http.get("/v1/learning").is_success)
            for block in batched(read_rows(table, row_count), 200):
                replies = [
                    reply
                    for rows in batched(block, 5)
                    for reply in asyncio.run(
                        load.post_concurrently(
                            server, [{"state": r["text"], "questions": RUBRIC} for r in rows]
                        )
                    )
                ]
                tokens = np.mean([reply.body["usage"]["input_tokens"] for reply in replies])
                print(f"{len(replies)} more requests, {tokens:.1f} tokens each")
                for question in server.http.get("/v1/learning").json()["questions"]:
                    fields = {
                        k: v for k, v in question.items() if k not in ("history", "events", "key")
                    }
                    print(f"  {json.dumps(fields)}", flush=True)


if __name__ == "__main__":
    app()
