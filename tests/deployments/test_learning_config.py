"""The learner's entry, and the checks that `compass serve --learn` makes before Ray starts."""

import pytest

from compass.contract.request import validate_request
from compass.errors import UsageError
from compass.learning.database import lock_directory
from compass.learning.messages import Routes, SampleRates
from deployments.config import LearnerArgs
from deployments.ingress.learning.sampling import MIN_OCCURRENCES, Sampler
from deployments.launcher import learning
from deployments.launcher.default_config import build_catalogue_config
from harness import tiny


def build_config(directory, **args):
    config = build_catalogue_config()
    learning.add_learner(config, {"directory": str(directory), **args})
    learning.check_learner(config)
    return config


def test_a_teacher_in_a_directory_gets_an_entry(tmp_path, tiny_directory):
    *_, teacher, learner = build_config(tmp_path, teacher=str(tiny_directory))["applications"]
    assert teacher["name"] == learner["args"]["teacher"] == "compass-0.0.1"
    config = build_config(tmp_path, teacher="compass-1.2.0")
    assert len(config["applications"]) == len(build_catalogue_config()["applications"]) + 1
    with pytest.raises(UsageError, match="already has a learner"):
        learning.add_learner(config, {"directory": str(tmp_path)})


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"error_budget": 2}, "args.error_budget is invalid"),
        ({"teacher": "http://127.0.0.1:9"}, "write NAME@URL"),
        ({"teacher": "unknown"}, "Unknown model 'unknown'"),
    ],
)
def test_invalid_args_are_rejected_before_the_directory_is_created(tmp_path, args, message):
    with pytest.raises(UsageError, match=message):
        build_config(tmp_path / "learned", **args)
    assert not (tmp_path / "learned").exists()


def test_a_second_server_cannot_use_the_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(learning, "_LOCK_TIMEOUT_S", 0)
    with lock_directory(tmp_path, 0), pytest.raises(UsageError, match="Another server"):
        build_config(tmp_path)


def test_a_teacher_splits_into_its_name_and_url():
    args = LearnerArgs(directory="d", teacher="big@http://user:secret@127.0.0.1:9/v1")
    assert args.split_teacher() == ("big", "http://user:secret@127.0.0.1:9")


def test_a_question_is_recorded_once_it_recurs_for_one_tenant():
    request = validate_request({"state": "", "questions": tiny.TICKET})
    sampler, routes = Sampler(), Routes(None, {}, {}, {}, SampleRates(0.2, 0.5))
    for _ in range(MIN_OCCURRENCES - 1):
        assert sampler.sample_questions(request, "first", routes, 0.0) == {}
    assert sampler.sample_questions(request, "second", routes, 0.0) == {}
    for draw, flags in [(0.1, (True, True)), (0.3, (False, True)), (1.0, (False, False))]:
        samples = sampler.sample_questions(request, "first", routes, draw)
        assert [(s.is_audit, s.is_sampled) for s in samples.values()] == [flags] * 3
