"""URLs as the input and output of a run in this process, against a real S3 server."""

import gzip
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from compass.cli import app
from compass.data.storage.location import Location
from compass.errors import UsageError
from harness.tiny import TICKET
from tests.bulk.stubs import serve_stub

TABLE = b"id,text\n1,Charged twice\n2,\n3,Late parcel\n"


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("questions.json").write_text(json.dumps(TICKET))
    with serve_stub() as server:

        def invoke_command(source, output, *flags):
            command = ["run", source, "--output", output, "--questions", "questions.json", "--json"]
            command += ["--state-column", "text", "--url", server.url, *flags]
            return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)

        yield invoke_command


def test_a_file_from_a_url_to_a_url_equals_the_local_run(bucket, run_command):
    source, output = f"{bucket}/single/in put.csv.gz", f"{bucket}/single/out.csv"
    Location.from_string(source).write_bytes(gzip.compress(TABLE))
    Path("in.csv").write_bytes(TABLE)
    run_command("in.csv", "out.csv")
    summary = run_command(source, output, "--least-sure", "1")
    assert Location.from_string(output).read_bytes() == Path("out.csv").read_bytes()
    assert (summary["output"], summary["least_sure"]) == (output, f"{output[:-4]}.least-sure.csv")
    assert summary["first_error"].startswith(f"{source}, line 3")
    assert [path for path in Path("cache").rglob("*") if path.is_file()] == []
    with pytest.raises(UsageError, match=f"^{output} already exists"):
        run_command(source, output)


def test_overwrite_backs_up_corrections_at_a_url_under_a_free_name(bucket, run_command):
    directory = Location.from_string(f"{bucket}/corrected")
    Path("in.csv").write_bytes(TABLE)
    corrected = b"id,text,team_answer,team_probability,team_correction\n9,Gone,a,1,billing\n"
    (directory / "out.csv").write_bytes(corrected)
    (directory / "out.1.csv").write_bytes(b"an earlier backup")
    run_command("in.csv", f"{directory}/out.csv", "--overwrite")
    assert (directory / "out.1.csv").read_bytes() == b"an earlier backup"
    assert (directory / "out.2.csv").read_bytes() == corrected
    assert b"Late parcel" in (directory / "out.csv").read_bytes()


def test_errors_in_a_downloaded_part_name_its_url(bucket, run_command):
    Location.from_string(f"{bucket}/text/a.csv").write_bytes(TABLE)
    assert run_command(f"{bucket}/text", "dataset")["rows"] == 3
    Location.from_string(f"{bucket}/text/b.csv").write_bytes(TABLE + b"4,too,wide\n")
    for output in ("other-dataset", "out.csv"):
        with pytest.raises(UsageError, match=f"^{bucket}/text/b.csv, line 5"):
            run_command(f"{bucket}/text", output)
    with pytest.raises(UsageError, match="does not exist"):
        run_command(f"{bucket}/absent", "out.csv")


def test_an_interrupted_upload_leaves_no_object(bucket):
    location = Location.from_string(f"{bucket}/interrupted/out.csv")
    with pytest.raises(KeyboardInterrupt), location.write_atomically() as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert location.parent.list_entries() == []
