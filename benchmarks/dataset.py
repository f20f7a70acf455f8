"""The time and memory of a run to a Parquet dataset, with a stub model, as the input grows.

    python -m benchmarks.dataset [--rows 100000 --rows 1000000] [--ray]
    python -m benchmarks.dataset --encoder

The input is one Parquet file, and there is one choice question. Each size runs in a new process.
With --ray that process starts a local cluster with two actors, and the totals include all of Ray.
With --encoder it measures the rate of a real encoder head instead, in this process.
"""

import multiprocessing
import os
import time
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from compass.bulk.dataset.run import run_dataset
from compass.data.tables.options import InputOptions
from compass.deciders.pinned import PinnedModel
from compass.deciders.resolution import ModelReference
from compass.versions.version import find_version
from deployments.ray_data.connection import open_executor
from harness.constant_decider import ConstantDecider

_QUESTIONS = {"team": {"type": "choice", "criteria": dict.fromkeys(["billing", "shipping"])}}
_TEXT = "I was charged twice for order {}, and the parcel is late. Please send the money back."
_PART_ROWS = 10_000
_SAMPLE_INTERVAL_S = 1


def write_input(path: Path, row_count: int) -> None:
    with pq.ParquetWriter(path, pa.schema({"id": pa.int64(), "text": pa.string()})) as writer:
        for ids in batched(range(row_count), 100_000, strict=False):
            writer.write_table(pa.table({"id": ids, "text": list(map(_TEXT.format, ids))}))


def run_job(directory: Path, use_ray: bool) -> None:
    os.environ.setdefault("RAY_worker_niceness", "0")
    model = PinnedModel(
        ConstantDecider.name, find_version(ConstantDecider.name), [], ConstantDecider
    )
    summary = run_dataset(
        directory / "input.parquet",
        _QUESTIONS,
        directory / "output",
        lambda _: model,
        open_executor=partial(open_executor, "local", 2, 1) if use_ray else None,
        options=InputOptions(state_columns="text"),
        part_rows=_PART_ROWS,
    )
    assert not summary.failed, summary.first_error


def measure_job(directory: Path, use_ray: bool) -> tuple[float, float, float]:
    """Return the wall seconds, and the CPU seconds and peak PSS in MiB of the process tree."""
    job = multiprocessing.get_context("spawn").Process(target=run_job, args=(directory, use_ray))
    start_time, cpu_seconds, peak_bytes = time.monotonic(), {}, 0
    job.start()
    root = psutil.Process(job.pid)
    while job.is_alive():
        job.join(_SAMPLE_INTERVAL_S / (1 if use_ray else 10))
        total_bytes = 0
        with suppress(psutil.NoSuchProcess):
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                    total_bytes += process.memory_full_info().pss
        peak_bytes = max(peak_bytes, total_bytes)
    if job.exitcode:
        raise typer.Exit(1)
    return time.monotonic() - start_time, sum(cpu_seconds.values()), peak_bytes / 2**20


def measure_encoder_rate(directory: Path) -> float:
    """Return the rows per CPU second after the first part, which also loads the model."""
    from compass.versions.encoders import ENCODERS
    from harness import tiny, tiny_encoder

    base = tiny.build_version(tiny.write_checkpoint(directory / "base"), format="verify")
    version = tiny_encoder.build_encoder_version(base, ENCODERS["english"], "compass-0.0.2")
    write_input(directory / "input.parquet", 2000)
    samples = []
    run_dataset(
        directory / "input.parquet",
        {"team": tiny.TICKET["team"]},
        directory / "output",
        lambda _: PinnedModel.from_reference(ModelReference(version)),
        options=InputOptions(state_columns="text"),
        progress=lambda _, done, total: done and samples.append((done, time.process_time())),
    )
    return (samples[-1][0] - samples[0][0]) / (samples[-1][1] - samples[0][1])


def main(
    rows: Annotated[list[int] | None, typer.Option(help="Default: 0.1, 0.3 and 1 million.")] = None,
    ray: bool = False,
    encoder: bool = False,
) -> None:
    if encoder:
        with TemporaryDirectory() as temp_directory:
            print(f"{measure_encoder_rate(Path(temp_directory)):.0f} rows per CPU second")
        return
    for row_count in rows or [100_000, 300_000, 1_000_000]:
        with TemporaryDirectory() as temp_directory:
            write_input((directory := Path(temp_directory)) / "input.parquet", row_count)
            wall_s, cpu_s, peak_mib = measure_job(directory, ray)
            ids = pq.read_table(directory / "output", columns=["id"])["id"]
            assert ids.to_pylist() == list(range(row_count))
        print(
            f"{row_count} rows: {wall_s:.1f} s, {cpu_s:.1f} CPU s, peak {peak_mib:.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
