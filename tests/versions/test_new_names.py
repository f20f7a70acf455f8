"""No new version takes a catalogue name, but a stored version may have one."""

import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from compass import Compass
from compass.cli import app
from compass.errors import UsageError
from compass.evaluation.checks import EVERYDAY
from compass.versions.directory import CATALOGUE_DIRECTORY, SPEC_FILE
from compass.versions.spec import LEARNED_PREFIX, USER_NAME_PATTERN
from compass.versions.version import check_name, find_version, list_catalogue
from harness import tiny


@pytest.mark.parametrize(
    "command", [f"tune {EVERYDAY} --base", f"train {EVERYDAY} --base", "merge"]
)
def test_catalogue_name_is_rejected(command, tuned_directory, tmp_path):
    arguments = f"{command} {tuned_directory} --name compass-1.4.0 --output {tmp_path / 'new'}"
    result = CliRunner().invoke(app, arguments.split())
    assert "compass-1.4.0 is the name of a catalogue version" in str(result.exception)
    assert not list(tmp_path.iterdir())


def test_stored_version_with_a_catalogue_name_opens(tuned_directory, tmp_path):
    version = find_version(tuned_directory)
    renamed_spec = version.spec.model_copy(update={"name": "compass-1.4.0"})
    replace(version, spec=renamed_spec).write_directory(tmp_path / "stored")
    stored, original = (
        Compass(path).decide("Charged twice.", tiny.TICKET)
        for path in (tmp_path / "stored", tuned_directory)
    )
    assert (stored.model, stored.answers) == ("compass-1.4.0", original.answers)


def test_catalogue_avoids_the_reserved_names():
    reserved = re.compile(f"{USER_NAME_PATTERN}|{re.escape(LEARNED_PREFIX)}")
    assert list(filter(reserved.match, list_catalogue())) == []
    for number in ("1.2.1", "1.2.8", "1.3.0", "1.6.1", "2.0.10", "10.0.0"):
        assert re.match(USER_NAME_PATTERN, f"compass-{number}")
        check_name(f"compass-{number}", find_version("compass-1.6.0").spec)


def test_directory_with_a_catalogue_name_is_never_silently_replaced(
    tuned_directory, tmp_path, monkeypatch
):
    version = find_version(tuned_directory)
    renamed = replace(version, spec=version.spec.model_copy(update={"name": "compass-1.6.0"}))
    renamed.write_directory(tmp_path / "compass-1.6.0")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"ambiguous.*Pass \./compass-1\.6\.0"):
        find_version("compass-1.6.0")
    assert find_version("./compass-1.6.0").digest == version.digest
    assert not find_version("compass-latest").spec.heads


def test_cpu_default_shares_the_adapter_of_its_base():
    base, default = find_version("compass-1.2.0"), find_version("compass-1.6.0")
    assert (default.weights_key, default.is_head_only) == (base.weights_key, False)
    assert default.spec.temperatures == base.spec.temperatures and default.digest != base.digest
    assert [path.name for path in (CATALOGUE_DIRECTORY / "compass-1.6.0").iterdir()] == [SPEC_FILE]
