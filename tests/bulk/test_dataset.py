"""Runs to a Parquet dataset, in this process."""

import gzip
import json
import os
import stat
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from compass.bulk.dataset.run import run_dataset
from compass.cli import app
from compass.data.tables.options import InputOptions
from compass.data.tables.table import Table
from compass.deciders.pinned import PinnedModel
from compass.errors import ModelError, Unavailable, UsageError
from harness.tiny import TICKET
from tests.bulk.runner import run_with_stub
from tests.bulk.stubs import MODEL_NAME, SimulatedKill, StubDecider, serve_stub


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_to_dataset(source="in", output="out", decider=None, questions=TICKET, **options):
    decider = decider or StubDecider()
    model = PinnedModel(options.pop("name", decider.name), None, [], lambda settings: decider)
    return run_dataset(source, questions, output, lambda _: model, **{"part_rows": 2} | options)


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, name, row_group_size=3)
        elif isinstance(content, list):
            Path(name).write_text("".join(json.dumps(row) + "\n" for row in content))
        else:
            Path(name).write_bytes(content)


def write_texts(row_count=7):
    write_files({"in/a.jsonl": [{"text": f"row {index}"} for index in range(row_count)]})


def list_states(decider):
    return [request.state["text"] for request in decider.requests]


def assert_equals_local_run(source="in", output="out", questions=TICKET, **options):
    expected = run_with_stub(f"{output}.parquet", source=source, questions=questions, **options)
    actual = run_to_dataset(source, output, questions=questions, options=InputOptions(**options))
    assert pq.read_table(output).equals(pq.read_table(f"{output}.parquet"))
    for name in ("rows", "failed", "input_tokens", "resumed"):
        assert getattr(actual, name) == getattr(expected, name)


def build_log_line(question_id):
    return {"request": {"state": question_id, "questions": {question_id: TICKET[question_id]}}}


@pytest.mark.parametrize(
    ("files", "options"),
    [
        (
            {
                "in/team=a/0.parquet": pa.table(
                    {"text": list("abcde"), "n": pa.array(range(5), "int8")}
                ),
                "in/team=a/1.parquet": pa.table({"text": pa.array([], "string")}),
                "in/team=007/0.parquet": pa.table(
                    {"n": [2**40], "at": pa.array([1], "timestamp[ns]")}
                ),
            },
            {},
        ),
        (
            {
                "in/a.csv": b"id,text\n",
                "in/k=1/b.csv.gz": gzip.compress(b"id,text\n1,<b>x</b>\n2,\n3,too long\n"),
                "in/z.csv": b"other\nno text\n",
            },
            {"state_columns": "text", "html_columns": "text"},
        ),
        (
            {"in/a.jsonl": [{"t": {}}] * 40, "in/b.jsonl": [{"t": {"body": "only here"}}]},
            {"state_columns": "t.body"},
        ),
        (
            {"in/a.jsonl": [build_log_line("team"), {}], "in/b.jsonl": [build_log_line("urgent")]},
            {"questions": None},
        ),
        ({"in.csv": b"text,x,x\na,1,2\nb,3,4\nc,5,6\n"}, {"source": "in.csv"}),
    ],
    ids=["parquet", "csv", "path", "log", "duplicate-names"],
)
def test_a_dataset_equals_the_single_file_output(files, options):
    write_files(files)
    assert_equals_local_run(**options)


def test_a_dataset_as_input_keeps_its_corrections_and_other_answers():
    write_texts()
    run_with_stub("first.parquet", source="in")
    table = pq.read_table("first.parquet")
    index = table.schema.get_field_index("team_correction")
    corrected = table.set_column(index, "team_correction", [["ok", *[None] * 6]])
    write_files({"second/a.parquet": corrected})
    assert_equals_local_run("second", questions={"team": TICKET["team"]})
    assert pq.read_table("out")["team_correction"][0] == table["team_answer"][0]
    assert_equals_local_run("out", "third")


_CELLS = st.sampled_from([None, True, 0, -3, 2**60, 2**70, 0.5, "", "text", [1], {"k": "v"}])
_ROWS = st.dictionaries(st.sampled_from("abc"), _CELLS, min_size=1)


@settings(max_examples=20)
@given(st.lists(st.lists(_ROWS, min_size=2, max_size=4), min_size=1, max_size=3))
def test_column_types_do_not_depend_on_the_division_into_parts(tmp_path_factory, files):
    os.chdir(tmp_path_factory.mktemp("case"))
    write_files({f"in/c={index}/rows.jsonl": rows for index, rows in enumerate(files)})
    assert_equals_local_run()


@pytest.mark.parametrize("kill_after", [0, 3, 6])
def test_an_interrupted_run_is_unreadable_and_resumes_after_its_finished_parts(kill_after):
    write_texts()
    with pytest.raises(SimulatedKill):
        run_to_dataset(decider=StubDecider(kill_after=kill_after))
    with pytest.raises(pa.ArrowInvalid, match="INCOMPLETE"):
        pq.read_table("out")
    with pytest.raises(UsageError, match="unfinished run"):
        Table(Path("out"))
    with pytest.raises(UsageError, match="unfinished run"):
        run_to_dataset("out/*1-*.parquet", "other")
    assert not Path("out/_SUCCESS").exists()

    summary = run_to_dataset(decider=(decider := StubDecider()), part_rows=5)
    assert summary.resumed == kill_after // 2 * 2
    assert list_states(decider) == [f"row {index}" for index in range(summary.resumed, 7)]
    run_with_stub("local.parquet", source="in")
    assert pq.read_table("out").equals(pq.read_table("local.parquet"))
    assert Path("out/_SUCCESS").exists()
    assert run_to_dataset(decider=StubDecider(kill_after=0)).resumed == 7


def test_only_rows_with_a_server_error_are_asked_again():
    class FailingDecider(StubDecider):
        def answer_each(self, requests):
            for result in super().answer_each(requests):
                yield ModelError("Failed.") if list_states(self)[-1] == "row 3" else result

    write_texts()
    summary = run_to_dataset(decider=FailingDecider())
    assert (summary.failed, summary.to_ask_again) == (1, 1)
    assert summary.first_error == f"{Path('in/a.jsonl').resolve()}, row 4: Failed."
    summary = run_to_dataset(decider=(decider := StubDecider()))
    assert (list_states(decider), summary.failed, summary.resumed) == (["row 3"], 0, 6)
    assert pq.read_table("out")["compass_error"].null_count == 7
    assert sorted(path.name for path in Path("out").glob("[_.]*")) == ["_SUCCESS", "_compass.json"]


def test_another_run_needs_overwrite_which_deletes_only_parts():
    write_texts()
    run_to_dataset()
    Path("out/_notes.txt").write_text("kept")
    with pytest.raises(UsageError, match="another model"):
        run_to_dataset(decider=StubDecider("compass-9.9.9"))
    write_texts(3)
    with pytest.raises(UsageError, match="another input"):
        run_to_dataset()
    with pytest.raises(SimulatedKill):
        run_to_dataset(decider=StubDecider(kill_after=2), overwrite=True)
    assert not Path("out/_SUCCESS").exists()
    assert run_to_dataset(overwrite=True).resumed == 2
    assert run_to_dataset(overwrite=True).resumed == 0
    assert (len(pq.read_table("out")), Path("out/_notes.txt").read_text()) == (3, "kept")


def test_unsafe_outputs_are_rejected_even_with_overwrite():
    write_texts()
    write_files({"theirs/part-0.parquet": b"data"})
    Path("link").symlink_to("in")
    rejections = {"theirs": "did not write", "in/out": "part of the input", "link/out": "part of"}
    for output, message in (rejections | {"theirs/part-0.parquet": "is a file"}).items():
        with pytest.raises(UsageError, match=message):
            run_to_dataset(output=output, overwrite=True)
    assert Path("theirs/part-0.parquet").read_bytes() == b"data"


def test_a_changed_file_or_model_stops_the_run():
    class EditingDecider(StubDecider):
        def answer_each(self, requests):
            write_files({"in/b.jsonl": [{"text": "edited"}]})
            return super().answer_each(requests)

    write_files({"in/a.jsonl": [{"text": "a"}], "in/b.jsonl": [{"text": "b"}]})
    with pytest.raises(UsageError, match=r"b\.jsonl changed during the run"):
        run_to_dataset(decider=EditingDecider())
    with pytest.raises(Unavailable, match=f"changed from {MODEL_NAME}"):
        run_to_dataset(output="other", decider=StubDecider("compass-9.9.9"), name=MODEL_NAME)


def test_a_new_dataset_is_no_more_open_than_its_input():
    write_texts()
    Path("in/a.jsonl").chmod(0o600)
    run_to_dataset()
    assert stat.S_IMODE(Path("out").stat().st_mode) & 0o777 == 0o700


def test_the_command_takes_globs_and_selects_the_output_by_its_name():
    write_files({f"in/y={y}/{n}": b"text\nhello\n" for y in (1, 2) for n in ("a.csv", "b.tsv")})
    Path("questions.json").write_text(json.dumps(TICKET))
    with serve_stub() as server:

        def run_command(output, *flags, source="in/*/*.csv"):
            command = ["run", source, "--output", output, "--questions", "questions.json", *flags]
            CliRunner().invoke(app, [*command, "--url", server.url], catch_exceptions=False)

        for output in ("file.parquet", "dataset", "dataset.parquet/"):
            run_command(output)
            assert Path(output).is_dir() == output.startswith("dataset")
            assert pq.read_table(output)["y"].to_pylist() == ["1", "2"]
        for arguments, message in [
            (["in/y=1/out.csv"], "would be read as input"),
            (["out", "--least-sure", "5"], "--least-sure requires"),
            (["out", "--actors", "2"], "--actors requires"),
            (["out.csv", "--part-rows", "2"], "--part-rows requires"),
            (["out.csv", "--ray-address", "local"], "directory of Parquet"),
            (["out", "--ray-address", "http://127.0.0.1:9"], "HOST:PORT"),
            (["ftp://127.0.0.1/out"], "s3:// or gs://"),
            (["s3://user:secret@127.0.0.1/out"], "no credentials in the URL"),
        ]:
            with pytest.raises(UsageError, match=message):
                run_command(*arguments)
        with pytest.raises(UsageError, match=r"^in/\*\* mixes the formats"):
            run_command("out.csv", source="in/**")
