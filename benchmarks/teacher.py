"""Compares the accuracy and calibration of a student with those of its teacher.

    python -m benchmarks.teacher TRAIN.jsonl DEV.jsonl [--base compass-1.0.0]

The teacher is the base tuned on a random half of TRAIN. The student is the base tuned on the other
half, with the teacher's pseudo-labels instead of the true labels. Both are evaluated on DEV.
"""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

import compass
from compass.evaluation import tables


def main(train: Path, dev: Path, base: str = "compass-1.0.0", seed: int = 0):
    cases = [json.loads(line) for line in train.read_text().splitlines()]
    random.Random(seed).shuffle(cases)
    half = len(cases) // 2
    with TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        labelled, unlabelled = directory / "labelled.jsonl", directory / "unlabelled.jsonl"
        labelled.write_text("\n".join(map(json.dumps, cases[:half])))
        unlabelled.write_text("\n".join(json.dumps(case | {"labels": {}}) for case in cases[half:]))
        teacher, student = directory / "teacher", directory / "student"
        for tuning in (
            compass.tune(labelled, base=base, name="compass-0.0.1", output=teacher, encoder="none"),
            compass.tune(
                unlabelled,
                base=base,
                name="compass-0.0.2",
                output=student,
                encoder="none",
                teacher=teacher,
            ),
        ):
            methods = [entry.method for entry in tuning.version.tuned]
            print(tuning.version.spec.name, methods, flush=True)
        evaluation = compass.evaluate(dev, models=[teacher, student])
    for role, metrics in zip(("Teacher", "Student"), evaluation.models, strict=True):
        summary = metrics.overall.summary
        print(f"{role}: accuracy {summary.accuracy:.3f}, ECE {summary.calibration_error:.3f}")
    print(tables.format_conclusion(evaluation.comparisons[0], evaluation.measure))


if __name__ == "__main__":
    typer.run(main)
