"""Times each feature through Python, HTTP and the CLI, at one size and at ten times that size.

    python -m benchmarks.interfaces [--rows 200] [--production] [--only teacher]

The model is a tiny random one, so the times measure everything except the model. In the table of
features, "Python" excludes imports, "HTTP" is the same call against a server, and the two commands
include their start-up. `--only` selects the rows whose name contains that text, and `--rows 0`
omits that table.
"""

import asyncio
import json
import logging
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd
import typer

import compass
from compass import Compass
from compass.deciders.address import ServerAddress
from deployments.launcher.default_config import build_serve_config
from harness import cluster, load, tiny
from harness.workloads import Workload, generate_requests, generate_text

MINIMAL = Workload(5, 1, option_count=2)
WORKLOADS = {
    "1 question": MINIMAL,
    "40 questions": Workload(10, 40, option_count=2),
    "400 questions": Workload(10, 400, option_count=2),
    "255 options": Workload(10, 1, option_count=255),
    "a long state": Workload(1400, 1),
}
BASE, TUNED, NEW = "compass-0.0.1", "compass-0.0.2", "compass-0.0.3"
TEAM_WORDS = {"billing": "refund", "shipping": "delivery", "technical": "login"}
TUNING_ROW_COUNT = 150


def time_call(function, *arguments):
    started_at = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started_at


def run_command(*arguments):
    command = [sys.executable, "-m", "compass", *map(str, arguments)]
    if (process := subprocess.run(command, capture_output=True)).returncode:
        sys.exit(process.stderr.decode())


def print_row(*cells):
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def generate_tickets(rng, row_count):
    """One word in each text determines its labels, so that even random weights can be tuned."""
    teams = rng.choices(list(TEAM_WORDS), k=row_count)
    return pd.DataFrame(
        {
            "text": [f"{generate_text(rng, 4)}{f' {TEAM_WORDS[team]}' * 3}" for team in teams],
            "team": teams,
            "urgent": [team == "technical" for team in teams],
            "mood": [list(TEAM_WORDS).index(team) for team in teams],
        }
    )


def convert_to_openai(state, questions):
    """Return the body of `POST /v1/decisions` for `questions`, which must all be choices."""
    converted = [
        {
            "type": "choice",
            "name": name,
            "instructions": question["instructions"],
            "choices": [
                {"value": key, "description": description or key}
                for key, description in question["criteria"].items()
            ],
        }
        for name, question in questions.items()
    ]
    return {"model": BASE, "input": state, "questions": converted}


def post_json(server, route, body):
    return server.http.post(route, json=body).raise_for_status().json()


def benchmark_round_trips(server, rng, seconds=5):
    """Send a minimal request, so that the latency is that of Ray and the ingress."""
    for client_count in (1, 32):
        clients = load.run_closed_loop(
            server, lambda: generate_requests(rng, MINIMAL)[0], client_count, seconds
        )
        times = [reply.seconds for reply in asyncio.run(clients) if reply.status == 200]
        print_row(f"{client_count} at a time", f"{len(times) / seconds:.0f}/s", median(times))


def benchmark_requests(server, directory, rng):
    local, remote = Compass(directory / BASE), Compass(url=server.url)
    clients = {
        "Python": lambda body: local.decide(**body),
        "`/v1/systemone`": partial(post_json, server, "/v1/systemone"),
        "`/v1/decisions`": lambda b: post_json(server, "/v1/decisions", convert_to_openai(**b)),
        "`Compass(url=)`": lambda body: remote.decide(**body),
    }
    print_row("Request", "Tokens", *clients, "`ask`", "`ask --url`")
    for label, workload in WORKLOADS.items():
        [first], repeated = generate_requests(rng, workload), workload._replace(request_count=3)
        (path := directory / "questions.json").write_text(json.dumps(first["questions"]))
        time_ask = partial(time_call, run_command, "ask", first["state"], "--questions", path)
        print_row(
            label,
            local.decide(**first).usage.input_tokens,
            *(
                median(time_call(c, body) for body in generate_requests(rng, repeated))
                for c in clients.values()
            ),
            time_ask("--model", directory / BASE),
            time_ask("--url", server.url),
        )


class Scenarios:
    """Input files of one size. Each `prepare_` method returns a call for each of `INTERFACES`.

    The call is None if the feature is not available through that interface.
    """

    INTERFACES = ("Python", "HTTP", "Command", "Command with a server")

    def __init__(self, server, directory, row_count, rng):
        self._server, self._versions = server, directory
        self._directory, self._output_ids = directory / str(row_count), count()
        self._directory.mkdir()
        self._frame = generate_tickets(rng, row_count)
        self._frame.to_csv(self._directory / "cases.csv", index=False)
        self._frame[["text"]].to_csv(self._directory / "unlabelled.csv", index=False)
        self._frame.to_parquet(self._directory / "cases.parquet")
        self._frame.to_excel(self._directory / "cases.xlsx", index=False)
        self._questions = self._directory / "questions.json"
        self._questions.write_text(json.dumps(tiny.TICKET))
        states, team = self._frame["text"], {"team": tiny.TICKET["team"]}
        self._write_log("systemone", [{"state": s, "questions": tiny.TICKET} for s in states])
        self._write_log("decisions", [convert_to_openai(state, team) for state in states])

    def list_scenarios(self):
        return [
            *((f"answer, to {s}", self.prepare_run, BASE, s) for s in (".jsonl", ".xlsx")),
            ("answer, pandas or Parquet", self.prepare_run, BASE, ".parquet"),
            ("answer, a tuned rubric", self.prepare_run, TUNED, ".csv"),
            ("replay a log", self.prepare_replay, "systemone.jsonl"),
            ("replay a log of /v1/decisions", self.prepare_replay, "decisions.jsonl"),
            *((f"eval, from {s}", self.prepare_eval, f"cases{s}") for s in (".csv", ".xlsx")),
            ("eval, a log", self.prepare_eval, "systemone.jsonl"),
            ("eval, a log of /v1/decisions", self.prepare_eval, "decisions.jsonl"),
            ("tune", self.prepare_tune, "cases.csv"),
            ("tune, a log", self.prepare_tune, "systemone.jsonl"),
            ("tune, a teacher", self.prepare_distillation),
            ("train", self.prepare_train),
        ]

    def prepare_run(self, model, suffix):
        def decide_frame(client):
            client.decide_many(self._frame, tiny.TICKET, state_columns="text").to_frame()

        local, remote = Compass(self._versions / model), Compass(model, url=self._server.url)
        commands = self._build_commands("run", "cases.parquet", "--output", suffix, model)
        return partial(decide_frame, local), partial(decide_frame, remote), *commands

    def prepare_replay(self, file):
        return None, None, *self._build_commands("run", file, "--output", ".jsonl")

    def prepare_eval(self, file):
        report = self._make_path(".html")
        evaluate = partial(compass.evaluate, **self._get_keywords(file), report=report)
        return (
            partial(evaluate, models=self._versions / BASE),
            partial(evaluate, url=self._server.url),
            *self._build_commands("eval", file, "--report", ".html"),
        )

    def prepare_tune(self, file, **options):
        """Each call writes to a new parent directory, so that no teacher cache is reused."""
        options |= {"base": self._versions / BASE, "name": NEW, "encoder": "none"}
        keywords = self._get_keywords(file) | options | {"output": self._make_path() / NEW}
        flags = [f"--{name}={value}" for name, value in options.items()]
        command = ["tune", *self._get_arguments(file), *flags, "--output", self._make_path() / NEW]
        return partial(compass.tune, **keywords), None, partial(run_command, *command), None

    def prepare_distillation(self):
        local = self.prepare_tune("unlabelled.csv", teacher=self._versions / TUNED)
        remote = self.prepare_tune("unlabelled.csv", teacher=f"{TUNED}@{self._server.url}")
        return local[0], remote[0], local[2], remote[2]

    def prepare_train(self):
        flags = ["--base", self._versions / BASE, "--name", NEW, "--output", self._make_path()]
        command = ["train", *self._get_arguments("cases.csv"), *flags]
        return None, None, partial(run_command, *command), None

    def _build_commands(self, name, file, output_flag, suffix, model=BASE):
        """Yield the command `name` with a local model, and then with the server."""
        for target in ([self._versions / model], [model, "--url", self._server.url]):
            flags = [output_flag, self._make_path(suffix), "--model", *target]
            yield partial(run_command, name, *self._get_arguments(file), *flags)

    def _get_arguments(self, file):
        table_flags = ["--questions", self._questions, "--state-column", "text"]
        return [self._directory / file, *([] if file.endswith(".jsonl") else table_flags)]

    def _get_keywords(self, file):
        options = {"questions": self._questions, "state_columns": "text"}
        return {"cases": self._directory / file} | ({} if file.endswith(".jsonl") else options)

    def _make_path(self, suffix=""):
        return self._directory / f"output-{next(self._output_ids)}{suffix}"

    def _write_log(self, route, bodies):
        entries = [
            {"request": body, "response": post_json(self._server, f"/v1/{route}", body)}
            for body in bodies
        ]
        (self._directory / f"{route}.jsonl").write_text("\n".join(map(json.dumps, entries)))


def start_server(stack, directory, production, rng):
    """Write a base version and a version tuned from it, and serve both."""
    checkpoint = tiny.write_checkpoint(directory / "tiny")
    tiny.build_version(checkpoint, format="verify").write_directory(directory / BASE)
    tickets = generate_tickets(rng, TUNING_ROW_COUNT)
    options = {"base": directory / BASE, "name": TUNED, "output": directory / TUNED}
    tuning = compass.tune(tickets, tiny.TICKET, state_columns="text", encoder="none", **options)
    print("Tuned:", "; ".join(f"{entry.id}, {entry.method}" for entry in tuning.version.tuned))
    versions = {name: {"version": str(directory / name)} for name in (BASE, TUNED)}
    config = build_serve_config(versions, aliases={"compass-latest": BASE}, max_wait_s=600)
    config = cluster.apply_production_flags(config) if production else config
    server = stack.enter_context(cluster.start_server(config))
    for name in versions:
        server.wait_for_model(name, x_status="ready")
    os.environ[ServerAddress.from_url(server.url, is_default=False).key_variable] = server.key
    return server


def main(rows: int = 200, production: bool = False, only: str = ""):
    rng = random.Random()
    logging.getLogger("compass").setLevel(logging.ERROR)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        server = start_server(stack, directory, production, rng)
        print("All times are in seconds.\n")
        if not only:
            print_row("--help", time_call(run_command, "--help"))
            print_row("models", time_call(run_command, "models"))
            print_row("models --url", time_call(run_command, "models", "--url", server.url))
            benchmark_round_trips(server, rng)
            benchmark_requests(server, directory, rng)
        for row_count in (rows, 10 * rows) if rows else ():
            print_row(f"{row_count:,} rows", *Scenarios.INTERFACES)
            scenarios = Scenarios(server, directory, row_count, rng)
            for name, prepare, *arguments in scenarios.list_scenarios():
                if only in name:
                    print_row(name, *(time_call(c) if c else "-" for c in prepare(*arguments)))


if __name__ == "__main__":
    typer.run(main)
