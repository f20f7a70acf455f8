"""Compares the time of one untuned request in compass-1.6.0 and in compass-1.2.0.

    python -m benchmarks.shortlist CASES.jsonl [--count 20]

The versions alternate on the same cases, after one request each to warm up.
"""

import json
import time
from pathlib import Path

import numpy as np
import typer

from compass import Compass

NAMES = ("compass-1.2.0", "compass-1.6.0")


def measure_request(decider: Compass, case: dict) -> tuple[float, float, int]:
    """Return the wall-clock seconds, the CPU seconds and the input tokens."""
    started_at, cpu_started_at = time.perf_counter(), time.process_time()
    usage = decider.decide(case["state"], case["questions"]).usage
    elapsed_s, cpu_s = time.perf_counter() - started_at, time.process_time() - cpu_started_at
    return elapsed_s, cpu_s, usage.input_tokens


def main(path: Path, count: int = 20):
    cases = [json.loads(line) for line in path.read_text().splitlines()[: count + 1]]
    deciders = list(map(Compass, NAMES))
    rows = [[measure_request(decider, case) for decider in deciders] for case in cases]
    means = np.mean(rows[1:], axis=0)
    for name, (elapsed_s, cpu_s, token_count) in zip(NAMES, means, strict=True):
        print(f"{name}: {elapsed_s:.3f} s, {cpu_s:.3f} CPU s, {token_count:.0f} tokens")
    print(
        "Ratios: {:.1f} in time, {:.1f} in CPU time, {:.1f} in tokens".format(*means[0] / means[1])
    )


if __name__ == "__main__":
    typer.run(main)
