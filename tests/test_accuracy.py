"""The default CPU version, with its real weights, against its model card.

The packaged checks take minutes. So their answers are recorded, the recording is compared with the
card, and a sample is recomputed. To record them again: `python -m tests.test_accuracy`.
"""

import json
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from compass import Compass
from compass.data.labels.cases import read_cases
from compass.data.tables.options import InputOptions
from compass.evaluation.checks import CASE_FILES, load_card_scores
from compass.evaluation.predictions import run_model
from compass.versions.version import LATEST_CANDIDATES

NAME = LATEST_CANDIDATES[-1]
RECORDING = Path(__file__).with_name("recorded_checks.jsonl")
SAMPLE_STRIDE = 5  # odd, so that both halves of contrast pairs are sampled


def compute_probabilities(cases):
    """Return, for each case, each labelled question's probabilities."""
    results = run_model(Compass(NAME), NAME, cases).case_results
    return [{a.question_id: a.probabilities for a in result.answers} for result in results]


def read_packaged_cases():
    return read_cases(CASE_FILES, None, InputOptions())


@pytest.fixture(scope="module")
def recorded_cases():
    rows = map(json.loads, RECORDING.read_text().splitlines())
    return list(zip(read_packaged_cases(), rows, strict=True))


def test_recorded_answers_match_the_model_card(recorded_cases):
    """The card was measured in bfloat16, and float32 may flip one or two near ties."""
    card, outcomes = load_card_scores(NAME), defaultdict(list)
    for case, row in recorded_cases:
        outcomes[case.task] += (np.argmax(row[key]) == label for key, label in case.labels.items())
    assert outcomes.keys() == card.keys()
    extra_errors = {k: round(len(v) * card[k]) - sum(v) for k, v in outcomes.items()}
    assert max(extra_errors.values()) <= 2 and sum(extra_errors.values()) <= 4, extra_errors


@pytest.mark.slow
def test_cpu_default_gives_the_recorded_answers(recorded_cases):
    cases, expected_rows = zip(*recorded_cases[::SAMPLE_STRIDE], strict=True)
    assert {case.task for case in cases} == load_card_scores(NAME).keys()
    for actual, expected in zip(compute_probabilities(cases), expected_rows, strict=True):
        assert actual == {key: pytest.approx(row, abs=2e-3) for key, row in expected.items()}


if __name__ == "__main__":
    os.environ["COMPASS_DTYPE"] = "float32"
    rows = compute_probabilities(read_packaged_cases())
    rounded = ({key: np.round(value, 4).tolist() for key, value in row.items()} for row in rows)
    RECORDING.write_text("".join(json.dumps(row) + "\n" for row in rounded))
