"""`compass run --ray-address` and `decide_dataset` on two Ray nodes, with a real S3 server."""

import json
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from compass.cli import app
from compass.data.storage.location import Location, open_file_system
from harness import tiny
from harness.cluster import kill_process_tree, wait_until
from harness.object_store import BUCKET
from tests.bulk.stubs import serve_stub

ROW_COUNT, PART_ROWS = 240, 20
TIMEOUT_S = 300
EMPTY_ROW = 7


@pytest.fixture
def input_directory(tmp_path, monkeypatch):
    """Two Hive partitions of 120 rows. One row has no text."""
    monkeypatch.chdir(tmp_path)
    Path("questions.json").write_text(json.dumps(tiny.TICKET))
    for year, ids in {2025: range(120), 2026: range(120, ROW_COUNT)}.items():
        (directory := Path(f"tickets/year={year}")).mkdir(parents=True)
        texts = [None if i == EMPTY_ROW else f"ticket {i}" for i in ids]
        table = pa.table({"id": pa.array(ids, pa.int16()), "text": texts})
        pq.write_table(table, directory / "data.parquet", row_group_size=50)
    return Path("tickets")


def run_locally(*arguments):
    command = ["run", "tickets", "--output", "local.parquet", *map(str, arguments)]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 3
    return pq.read_table("local.parquet")


def read_dataset(name):
    return pq.read_table(f"{BUCKET}/{name}", filesystem=open_file_system("s3", BUCKET))


def list_part_actors(nodes):
    actors = []
    for process in nodes.list_processes():
        with suppress(psutil.Error):
            if "PartActor" in " ".join(process.cmdline()):
                actors.append(process)
    return actors


class RequestGate:
    """Counts the requests for each row, and blocks those for the rows from `limit`."""

    def __init__(self):
        self.limit, self.request_counts, self._condition = 0, Counter(), threading.Condition()

    def __call__(self, body):
        for state in body.get("states") or [body["state"]]:
            if state.startswith("ticket "):
                with self._condition:
                    self.request_counts[row_id := int(state.split()[1])] += 1
                    self._condition.wait_for(lambda i=row_id: i < self.limit, TIMEOUT_S)

    def set_limit(self, limit):
        with self._condition:
            self.limit = limit
            self._condition.notify_all()


def test_killing_a_worker_and_then_the_driver_loses_and_repeats_no_row(
    bucket, nodes, input_directory
):
    for path in input_directory.rglob("*.parquet"):
        Location.from_string(f"{bucket}/{path}").upload_file(path)
    output, gate = Location.from_string(f"{bucket}/answers"), RequestGate()

    def list_finished_parts():
        entries = {entry.location.path.name: entry for entry in output.list_entries()}
        return {n: e for n, e in entries.items() if n.startswith("part-00")}

    def wait_for_parts(part_count):
        """Wait until `part_count` parts are finished, and both actors are blocked in the next."""

        def is_blocked():
            assert driver.poll() is None, Path("driver.log").read_text()
            started_parts = {row_id // PART_ROWS for row_id in list(gate.request_counts)}
            return (len(list_finished_parts()), len(started_parts)) == (part_count, part_count + 2)

        gate.set_limit(part_count * PART_ROWS)
        wait_until(is_blocked, TIMEOUT_S, f"{part_count} parts")
        return list_finished_parts()

    with serve_stub(gate) as server:
        arguments = ["--questions", "questions.json", "--state-column", "text", "--url", server.url]
        command = [sys.executable, "-m", "compass", "run", f"{bucket}/tickets/*/*.parquet"]
        command += [*arguments, "--output", str(output), "--ray-address", nodes.address]
        # A node has one CPU, so each gets one actor.
        command += ["--part-rows", str(PART_ROWS), "--actor-cpus", "1", "--json"]
        with Path("driver.log").open("w") as log:
            driver = subprocess.Popen(command, env=nodes.env, stdout=log, stderr=log)
        try:
            first_parts = wait_for_parts(2)
            actors = list_part_actors(nodes)
            assert len({actor.environ()["RAY_RAYLET_PID"] for actor in actors}) == 2
            actors[0].kill()
            finished_parts = wait_for_parts(5)
            actors = list_part_actors(nodes)
            driver.kill()
            assert not psutil.wait_procs(actors, TIMEOUT_S)[1]
        finally:
            kill_process_tree(driver)
            counts_at_kill = gate.request_counts.copy()
            gate.set_limit(ROW_COUNT)

        with pytest.raises(pa.ArrowInvalid, match="INCOMPLETE"):
            read_dataset("answers")
        assert (output / "_SUCCESS").get_entry() is None
        options = {"capture_output": True, "text": True, "timeout": TIMEOUT_S}
        process = subprocess.run(command, env=nodes.env, **options)
        request_counts = gate.request_counts.copy()
        expected = run_locally(*arguments)

    assert process.returncode == 3, process.stderr
    summary = json.loads(process.stdout)
    assert (summary["rows"], summary["resumed"], summary["failed"]) == (ROW_COUNT, 100, 1)
    assert summary["first_error"].startswith(f"{bucket}/tickets/year=2025/data.parquet, row 8 ")
    assert read_dataset("answers").equals(expected)
    assert (output / "_SUCCESS").get_entry()
    assert first_parts.items() <= finished_parts.items() <= list_finished_parts().items()
    assert [request_counts[i] for i in range(100)] == [counts_at_kill[i] for i in range(100)]
    # Only the parts in progress at a kill were asked again: one at the first, two at the second.
    repeated_parts = {i // PART_ROWS for i, count in request_counts.items() if count > 1}
    assert repeated_parts in ({2, 5, 6}, {3, 5, 6})


_DECIDE_SCRIPT = """
import sys
from deployments.environment import confine_to_loopback
confine_to_loopback()
import ray, compass
ray.init(sys.argv[1])
dataset = ray.data.read_parquet(sys.argv[2])
answers = compass.decide_dataset(dataset, "questions.json", model=sys.argv[3], state_columns="text")
answers.write_parquet(sys.argv[4])
"""


def test_decide_dataset_equals_the_local_run(nodes, input_directory, tuned_directory):
    arguments = [nodes.address, input_directory.resolve(), tuned_directory, Path("out").resolve()]
    command = [sys.executable, "-c", _DECIDE_SCRIPT, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": TIMEOUT_S}
    process = subprocess.run(command, env=nodes.env, **options)
    assert process.returncode == 0, process.stderr[-4000:]
    arguments = ["--questions", "questions.json", "--state-column", "text"]
    expected = run_locally(*arguments, "--model", tuned_directory)
    actual = pq.read_table("out").sort_by("id")
    assert (actual.schema.names, actual.schema.types) == (
        expected.schema.names,
        expected.schema.types,
    )
    assert actual.to_pylist() == [pytest.approx(row, abs=1e-4) for row in expected.to_pylist()]
