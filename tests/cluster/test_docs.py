"""The manual's commands and samples, as written, against the shipped config and default version.

`compass` commands and Python samples run in this process, so that torch is imported only once.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from compass import Compass
from compass.api import labelled
from compass.cli import app
from compass.evaluation.checks import EVERYDAY
from compass.versions.version import find_version
from deployments.launcher.default_config import build_serve_config
from harness import cluster

ROOT = Path(__file__).parents[2]
DEFAULT = "compass-1.6.0"  # A tiny version replaces it in slow samples that no later step uses.
LEARNING_BLOCK_COUNT = 3  # the guide's first blocks, which need a server of their own


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    """The directory that the server starts in, and so finds `versions/` in."""
    directory = tmp_path_factory.mktemp("manual")
    (directory / "docs").symlink_to(ROOT / "docs")
    return directory


@pytest.fixture(scope="module")
def server(server_directory):
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(server_directory)
        patch.setenv("PATH", f"{cluster.BIN}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with cluster.start_server(config, COMPASS_API_KEYS=None) as running:
            running.wait_for_model("compass-latest", x_status="ready")
            yield running


@pytest.fixture
def directory(server, tmp_path, monkeypatch):
    """An empty directory to work in, but for the example files."""
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def rewrite_urls_to_loopback(server, text):
    text = text.replace("http://127.0.0.1:8000", server.url)
    text = text.replace("http://127.0.0.1:8265", server.dashboard_url)
    text = text.replace("https://api.typesafe.ai", server.url)
    assert all(url.startswith("http://127.0.0.1:") for url in re.findall(r"https?://\S+", text))
    return text


def run_bash(server, script):
    process = subprocess.run(
        ["bash", "-ec", rewrite_urls_to_loopback(server, script)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_commands(server, block):
    """Return the output of a block of simple commands."""
    output_text = ""
    for line in block.replace("\\\n", " ").splitlines():
        if line.startswith("compass "):
            arguments = shlex.split(rewrite_urls_to_loopback(server, line), comments=True)[1:]
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            output_text += result.stdout
        else:
            output_text += run_bash(server, line)
    print(output_text)
    return output_text


@pytest.fixture
def run_python(server, capsys):
    def run_sample(code):
        capsys.readouterr()
        exec(rewrite_urls_to_loopback(server, code), {})
        return capsys.readouterr().out

    return run_sample


def test_the_readme_request_gets_the_readme_answer(server):
    [request] = [block for block in read_code_blocks("README.md", "sh") if block.startswith("curl")]
    answer, documented = (
        json.loads(run_bash(server, request)),
        json.loads(read_code_blocks("README.md", "json")[0]),
    )
    assert (answer["model"], answer["usage"]) == (documented["model"], documented["usage"])
    for name, fields in documented["answers"].items():
        for field, value in fields.items():  # loose enough for bfloat16
            assert answer["answers"][name][field] == pytest.approx(value, abs=0.05)
    loaded = {
        name for name, model in server.list_models().items() if model["x_status"] != "on_demand"
    }
    assert loaded == {"compass-latest", documented["model"]}


def test_the_samples_for_clients(server, run_python, monkeypatch):
    exports, commands = read_code_blocks("docs/clients.md", "sh")
    for assignment in rewrite_urls_to_loopback(server, exports).split()[1:]:
        monkeypatch.setenv(*assignment.split("="))
    latest = server.list_models()["compass-latest"]["x_alias_of"]
    typesafe, openai = map(run_python, read_code_blocks("docs/clients.md", "python"))
    assert typesafe.startswith(f"{latest} 0.") and openai.startswith(f"{latest} 0.")
    assert "answer: technical" in run_commands(server, commands)


def test_the_samples_for_python(directory, run_python, tiny_directory):
    *decision_samples, tuning = read_code_blocks("docs/python.md", "python")
    local, remote, frame = map(run_python, decision_samples)
    tuned = run_python(tuning.replace(DEFAULT, str(tiny_directory)))
    assert local.split()[-2:] == ["billing", "shipping"]
    assert remote.split()[-1] == "True"
    assert "compass_error" in frame and "156" in frame
    assert tuned.startswith("compass-1.2.5 ")


def test_the_guide_goes_from_a_log_and_an_export_to_a_promoted_version(
    server, server_directory, tiny_directory, monkeypatch
):
    def replace_models(block):
        if "log.jsonl" in block:
            block = block.replace(DEFAULT, str(tiny_directory))
        # The guide's teacher needs a GPU, so the server's model replaces it.
        return block.replace("compass-2.0.0", f"compass-latest@{server.url}")

    monkeypatch.chdir(server_directory)
    before = server.list_models()["compass-latest"]["x_alias_of"]
    try:
        output_text = [
            run_commands(server, replace_models(block))
            for block in read_code_blocks("docs/your-data.md", "sh")[LEARNING_BLOCK_COUNT:]
        ]
        server.wait_for_model("compass-latest", x_alias_of="compass-1.2.1", x_status="ready")
        assert {entry.id or "hidden" for entry in Compass(url=server.url).tuned} == {"hidden"}
    finally:  # The guide's way to roll back also leaves the server as the other tests expect it.
        server.deploy_config(server.config)
        server.wait_for_model("compass-latest", x_alias_of=before, x_status="ready")
    merged = run_commands(server, read_code_blocks("docs/tuning.md", "sh")[0])
    assert [entry.id for entry in find_version("versions/1.2.8").tuned] == ["urgent", "team"], (
        merged
    )
    from_teacher, from_export, from_log, compared, *_ = output_text
    for output in (from_log, from_teacher):
        assert "agreement" in output and "accuracy" not in output
    assert "accuracy" in from_export and "agreement" not in from_export
    for number in ("1.2.1", "1.2.2", "1.2.3"):
        assert {entry.id for entry in find_version(f"versions/{number}").tuned} == {
            "team",
            "urgent",
        }
    assert "compass-1.2.1 against compass-1.6.0" in compared
    assert "team_correction" in (server_directory / "answers.least-sure.csv").read_text()


def test_the_guide_starts_learning_from_traffic(
    tiny_directory, tiny_encoder, tmp_path, monkeypatch
):
    serve, requests, status = read_code_blocks("docs/your-data.md", "sh")[:LEARNING_BLOCK_COUNT]
    assert serve in read_code_blocks("README.md", "sh")
    monkeypatch.chdir(tmp_path)
    versions = {"compass-0.0.1": {"version": str(tiny_directory)}}
    config = build_serve_config(versions, aliases={"compass-latest": "compass-0.0.1"})
    command = [cluster.BIN / "compass", *serve.split()[1:], "--encoder", tiny_encoder.checkpoint]
    with cluster.start_server(config, [*command, "--config"], COMPASS_API_KEYS=None) as learning:
        learning.wait_for_log("Compass is ready")
        assert run_bash(learning, requests).count('"noul":') == 15
        cluster.wait_until(lambda: "late" in run_commands(learning, status), timeout_s=120)


def test_the_reference_pages_commands(server, directory, tiny_directory, monkeypatch):
    (directory / "versions").mkdir()
    (directory / "versions/1.2.1").symlink_to(tiny_directory)
    (directory / "questions.yaml").write_text(read_code_blocks("docs/files.md", "yaml")[0])
    (directory / "tickets.csv").write_text(
        "text,urgent,team,mood\nCharged twice!,yes,billing,Annoyed"
    )
    (directory / "cases.jsonl").write_text(read_code_blocks("docs/evaluation.md", "json")[0])
    # The packaged checks take minutes, so one case replaces them, of a kind that no card has.
    check = json.loads(EVERYDAY.read_text().splitlines()[0]) | {"task": "sample"}
    (directory / "checks.jsonl").write_text(json.dumps(check))
    monkeypatch.setattr(labelled, "CASE_FILES", [directory / "checks.jsonl"])
    assert "answered 1 of 1 rows" in run_commands(
        server, read_code_blocks("docs/files.md", "sh")[0]
    )
    training = read_code_blocks("docs/training.md", "sh")[0].replace(DEFAULT, str(tiny_directory))
    assert "Wrote compass-1.3.0" in run_commands(server, training)
    evaluated, checked = (
        run_commands(server, block) for block in read_code_blocks("docs/evaluation.md", "sh")
    )
    assert "compass-0.0.1 against compass-1.6.0" in evaluated
    assert checked.count("Chance") == 2
