"""Builds requests, runs them on a `Model`, and compares their scores."""

from dataclasses import replace

import pytest

from compass.contract.request import validate_request
from harness import tiny

LONG_STATE = " ".join(f"line {i}." for i in range(60))


def build_request(state="Charged twice.", questions=tiny.TICKET):
    return validate_request({"state": state, "questions": questions})


def derive_version(version, **fields):
    return replace(version, spec=version.spec.model_copy(update=fields))


def run_request(model, request, **options):
    [finished] = model.run_requests([model.prepare_request(request, **options)])
    return finished


def score_request(model, request, **options):
    return run_request(model, request, **options).compute_scores()


def assert_scores_close(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    for name in actual:
        assert actual[name] == pytest.approx(expected[name], abs=tolerance)
