"""Globs and directories."""

from pathlib import Path

import pytest

from compass.data.storage.file_set import FileSet
from compass.data.storage.location import Location
from compass.errors import UsageError

FILES = ["a.csv", "b[1].csv", "y=1/c.csv", "y=1/m=2/d.csv", "y=2/e.txt"]


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [*FILES, "_SUCCESS", "y=1/.c.csv", "_temporary/f.csv"]:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).touch()


@pytest.mark.parametrize(
    ("pattern", "indices"),
    [
        ("in", [0, 1, 2, 3, 4]),
        ("in/**", [0, 1, 2, 3, 4]),
        ("in/*.csv", [0, 1]),
        ("in/**/*.csv", [0, 1, 2, 3]),
        ("in/*/*.csv", [2]),
        ("in/y=[1]", [2, 3]),
        ("i?/**/m=*/*", [3]),
        ("in/b[1].csv", [1]),
    ],
)
def test_a_pattern_selects_files_in_order(pattern, indices):
    file_set, locations = (
        FileSet.from_string(pattern),
        [Location.from_string(f"in/{n}") for n in FILES],
    )
    expected = [locations[index] for index in indices]
    assert [file.location for file in file_set.files] == expected
    assert list(filter(file_set.would_select, locations)) == expected


def test_partitions_are_read_below_the_fixed_prefix():
    for pattern, expected in {"in/*/m=2": {"y": "1", "m": "2"}, "in/y=1/m=*": {"m": "2"}}.items():
        file_set = FileSet.from_string(pattern)
        assert list(map(file_set.get_partitions, file_set.files)) == [expected]


def test_no_match_and_transaction_logs_are_rejected():
    for pattern, message in {"in/*.json": "matches no files", "out/*": "does not exist"}.items():
        with pytest.raises(UsageError, match=message):
            FileSet.from_string(pattern)
    Path("in/_delta_log").mkdir()
    with pytest.raises(UsageError, match="transaction log"):
        FileSet.from_string("in/*.csv")
