"""Simulates the learner's policy on a labelled table, with no server, over many audit samples.

    python -m benchmarks.learning_policy TABLE.csv QUESTIONS.json [--runs 20] [--drift-at 6000]

The table has the columns `text` and `intent`, and the teacher returns the label. Even runs keep the
file's order, and odd runs shuffle it. A fit takes 45 requests: 1.5 s at 30 requests a second.
"""

import csv
import json
from pathlib import Path

import numpy as np
import typer

from compass.contract.request import validate_request
from compass.encoders.encoder import load_encoder
from compass.encoders.texts import format_option
from compass.versions.encoders import DEFAULT_ENCODER, ENCODERS
from harness.streams import Stream, rotate_labels, simulate_stream


def embed_table(table: Path, questions: Path) -> Stream:
    body = {"state": "", "questions": json.loads(questions.read_text())}
    options = validate_request(body).questions["intent"].options
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    encoder, keys = load_encoder(ENCODERS[DEFAULT_ENCODER]), [option.key for option in options]
    return Stream(
        encoder.embed_texts([row["text"] for row in rows]),
        np.array([keys.index(row["intent"]) for row in rows]),
        encoder.embed_texts(list(map(format_option, options))),
    )


def print_runs(stream: Stream, runs: int, drift_at: int | None) -> None:
    print("run  teacher calls  first local  differing  final coverage  alarms")
    for seed in range(runs):
        count, generator = len(stream.labels), np.random.default_rng([seed, 1])
        order = generator.permutation(count) if seed % 2 else np.arange(count)
        ordered = stream._replace(embeddings=stream.embeddings[order], labels=stream.labels[order])
        if drift_at is not None:
            ordered = rotate_labels(ordered, drift_at)
        result = simulate_stream(ordered, 0.02, seed, sync_interval=15, training_delay=45)
        print(
            f"{seed:3} {result.teacher_call_count:14} {result.is_local.argmax():12} "
            f"{result.is_error.mean():10.2%} {result.is_local[-1000:].mean():15.2f}  "
            f"{result.alarm_indices}",
            flush=True,
        )


def main(table: Path, questions: Path, runs: int = 20, drift_at: int | None = None) -> None:
    print_runs(embed_table(table, questions), runs, drift_at)


if __name__ == "__main__":
    typer.run(main)
