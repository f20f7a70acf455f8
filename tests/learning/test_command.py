"""`compass learning`, on a directory in which two keys have each taught one question."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from compass.cli import app
from compass.data.labels.cases import read_cases
from compass.errors import UsageError
from tests.learning.test_store import KEY, QUESTION, Server


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("learning") / "learned")
    server.serve_requests(250, tenant="support")
    server.serve_requests(50, tenant="sales")
    server.database.close()
    return server.directory


@pytest.fixture
def learning(template, tmp_path, monkeypatch):
    shutil.copytree(template, tmp_path / "learned")
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        action, *flags = command.split()
        arguments = ["learning", action, "learned", *flags]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in flags else result.stdout

    return run_command


def get_states(learning):
    return {q["key_name"]: q["state"] for q in learning("status --json")["questions"]}


def test_status_shows_each_question_with_its_version(learning):
    serving, text = learning("status --json")["questions"][0], learning("status")
    assert f"topic (choice {KEY[:12]}, key name support): serving as {serving['version']}" in text
    assert f"coverage {serving['local_count'] / 250:.1%} of the last 250 requests" in text
    assert f"{serving['error_count']} of their {serving['sampled_count']} samples" in text
    assert "Error budget: 10%" in text and "key name sales): learning" in text


def test_pause_resume_and_rollback_name_only_the_questions_that_changed(learning):
    assert learning("pause --key-name support --json") == {
        "paused": [{"id": "topic", "key": KEY, "key_name": "support"}]
    }
    assert get_states(learning) == {"support": "paused", "sales": "learning"}
    assert learning("pause --key-name support").startswith("Nothing changed")
    assert learning("resume") == f"Resumed topic (choice {KEY[:12]}, key name support).\n"
    assert get_states(learning)["support"] == "serving"
    assert learning(f"rollback --question {KEY[:12]}").count("Rolled back") == 1
    assert get_states(learning)["support"] == "learning"


def test_export_and_delete(learning, tmp_path):
    def export_states():
        count = learning("export --output log.jsonl --overwrite --json")["case_count"]
        states = [case.request.state for case in read_cases([tmp_path / "log.jsonl"])]
        assert len(states) == count
        return set(states)

    states = export_states()
    assert learning("delete --request-id req_1") == "Deleted from req_1: 1 state.\n"
    assert states - export_states() == {"secret-1."}
    (tmp_path / "q.json").write_text(json.dumps({"other_id": QUESTION.model_dump()}))
    assert len(learning("delete --questions q.json --key-name support --json")["deleted"]) == 1
    assert get_states(learning) == {"sales": "learning"}
    learning("delete --all")
    assert "No question has recurred yet." in learning("status")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("delete", "or else --all"),
        ("rollback", "or else --all"),
        ("delete --all --question topic", "or else --all"),
        ("delete --question topic --question missing", "has no question 'missing'"),
        ("delete --request-id req_1 --all", "not both"),
        ("delete --request-id req_0", "no data of the request"),
        ("pause --key-name missing", "no question of the key name"),
        ("export --output learned/learning.sqlite --overwrite", "outside the learning directory"),
        ("export --output missing/log.jsonl", "an existing directory"),
        ("export --output notes.txt", "Pass --overwrite"),
    ],
)
def test_a_mistake_changes_nothing(learning, tmp_path, command, message):
    (tmp_path / "notes.txt").write_text("Notes")
    status = learning("status --json")
    with pytest.raises(UsageError, match=message):
        learning(command)
    assert (learning("status --json"), (tmp_path / "notes.txt").read_text()) == (status, "Notes")
