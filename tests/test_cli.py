import json
import sys
from pathlib import Path

import pytest

from compass import evaluate
from compass.cli import app, main
from compass.cli.options import FLAGS
from compass.deciders.resolution import ModelReference
from compass.errors import UsageError
from compass.evaluation.checks import EVERYDAY
from compass.tuning.cascade import FallbackModel
from compass.versions.version import find_version, list_catalogue
from harness import tiny
from harness.tiny_encoder import UNFAMILIAR_STATE, build_encoder_version, format_team_state

NAME = "compass-0.0.3"


@pytest.fixture
def compass(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["compass", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.mark.parametrize("name", [command.callback.__name__ for command in app.registered_commands])
def test_each_command_has_an_example_and_json(compass, name):
    status, stdout, _ = compass(name, "--help")
    assert (status, "Example" in stdout, "--json" in stdout) == (0, True, True)


def test_ask_prints_user_text_literally(compass, tiny_directory):
    status, stdout, _ = compass(
        "ask", "s", "q", "-l", "[red]low", "-l", "\x1b[2Jhigh", "--model", tiny_directory
    )
    assert (status, "[red]low" in stdout, "\x1b" in stdout) == (0, True, False)


def test_ask_and_models_show_thresholds_escalation_and_a_versions_parts(
    compass, tiny_directory, tiny_encoder, tmp_path
):
    (questions := tmp_path / "q.json").write_text(json.dumps(tiny.TICKET))
    fallback = FallbackModel.from_reference(ModelReference(tiny_directory), 0.02)
    for name, model in {"tuned": None, "cascade": fallback}.items():
        version = build_encoder_version(find_version(tiny_directory), tiny_encoder, NAME, model)
        version.write_directory(tmp_path / name)

    def ask(state, name, *flags):
        return compass("ask", state, "--questions", questions, "--model", tmp_path / name, *flags)[
            1
        ]

    state = format_team_state("shipping", 74)
    assert ask(state, "tuned").count("threshold") == 1
    assert "below its threshold of 0.6" in ask(UNFAMILIAR_STATE, "tuned")
    text = ask(state, "cascade")
    assert "clears its threshold of 0.6" in text and text.count("escalated to the fallback") == 2
    body = json.loads(ask(state, "cascade", "--json"))
    assert (body["x_clears_threshold"], len(body["x_escalated"])) == (["team"], 2)

    _, text, _ = compass("models", tmp_path / "cascade")
    assert f"Encoder: {tiny_encoder.checkpoint}\nFallback: compass-0.0.1, with an error" in text
    details = json.loads(compass("models", tmp_path / "cascade", "--json")[1])
    assert details["fallback"] == {"name": "compass-0.0.1", "error_budget": 0.02}
    assert details["tuned"][0]["has_gate"]


def test_models_lists_the_catalogue(compass):
    _, stdout, _ = compass("models", "--json")
    assert [model["name"] for model in json.loads(stdout)["models"]] == list_catalogue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ask state", "Give either a question"),
        ("ask s q -o a -o a", "same key"),
        ("ask s q --model compass-9.0.0", "Unknown model"),
        ("ask s --questions missing.yaml", "missing.yaml"),
        ("models --url nowhere", "has the form"),
        ("tune missing.csv --base compass-1.0.0 --name n --output o", "missing.csv"),
        (f"tune {EVERYDAY} --base compass-1.0.0 --name n --output o", "X.Y.Z"),
        ("eval --questions questions.yaml", "Name the file of cases"),
    ],
)
def test_usage_error_is_one_line(compass, arguments, message):
    status, stdout, stderr = compass(*arguments.split())
    assert (status != 0, stdout, stderr.count("\n"), message in stderr) == (True, "", 1, True), (
        stderr
    )


@pytest.mark.parametrize(
    ("content", "keyword", "flag"),
    [
        ("1,Late\n2,Lost\n", "`header_line=1`", "--header-line 1"),
        ("text,q\ncaf\xe9,yes\n", "`encoding='cp1252'`", "--encoding cp1252"),
        ("text,q\nLate,maybe\n", "`unlabelled=`", "--unlabelled"),
        ("text,other\nLate,yes\n", "`label_columns=`", "--label-column ID=COLUMN"),
    ],
)
def test_error_names_a_keyword_in_python_and_a_flag_in_the_cli(
    compass, tmp_path, content, keyword, flag
):
    (table := tmp_path / "t.csv").write_text(content, encoding="cp1252")
    (questions := tmp_path / "q.yaml").write_text("q: {type: noul, instructions: Late?}")
    with pytest.raises(UsageError, match=keyword):
        evaluate(table, questions)
    status, _, stderr = compass("eval", table, "--questions", questions)
    assert (status, flag in stderr, "`" in stderr) == (2, True, False)


def test_library_names_no_flag_and_every_translation_is_a_real_flag(compass):
    flags = [flag.split()[0] for flag in FLAGS.values()]
    help_text = "".join(compass(name, "--help")[1] for name in ("run", "tune"))
    assert [flag for flag in flags if flag not in help_text] == []
    package = Path(__file__).parents[1] / "compass"
    sources = {p: p.read_text() for p in package.rglob("*.py") if p.parent.name != "cli"}
    assert [(p.name, flag) for p, text in sources.items() for flag in flags if flag in text] == []
