"""Finding, reading and writing versions."""

import json
import pickle
import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save

from compass import hardware
from compass.errors import Unavailable, UnknownModel, UsageError
from compass.runtime.model import Model
from compass.versions import hub
from compass.versions.directory import ADAPTER_FILES, HEADS_FILE
from compass.versions.version import Version, find_version, list_catalogue
from harness import tiny


def test_catalogue_pins_commits():
    for name in list_catalogue():
        version = find_version(name)
        assert (version.spec.name, len(version.spec.revision)) == (name, 40)
        assert sum(map(len, version.files.values())) < 10**7


@pytest.mark.parametrize(("memory_gb", "name"), [(0, "1.6.0"), (8, "1.6.0"), (24, "2.0.0")])
def test_latest_alias_depends_on_gpu_memory(monkeypatch, memory_gb, name):
    monkeypatch.setattr(hardware, "get_gpu_memory_gb", lambda: memory_gb)
    assert find_version("compass-latest").spec.name == f"compass-{name}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format_version 4"),
        ({"adapter": "adapter"}, "adapter_config.json"),
        ({"heads": {"f": {"layer": 1, "feature": "last"}}}, "heads.safetensors"),
        ({"temprature": 2}, "temprature"),
    ],
)
def test_invalid_or_incomplete_directory_is_rejected(tiny_directory, tmp_path, change, message):
    spec = json.loads((tiny_directory / "version.json").read_text())
    (tmp_path / "version.json").write_text(json.dumps(spec | change))
    with pytest.raises(UsageError, match=message):
        find_version(tmp_path)


def test_write_directory_is_atomic_and_never_overwrites(tiny_directory, tmp_path):
    version = find_version(tiny_directory)
    with pytest.raises(UsageError, match="already exists"):
        version.write_directory(tiny_directory)
    with pytest.raises(TypeError):
        Version(version.spec, {"late": "not bytes"}).write_directory(tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_unknown_name_and_unpinned_spec_are_rejected():
    with pytest.raises(UnknownModel, match=r"^Unknown model.*compass-2\.0\.0"):
        find_version("compass-9.9.9")
    with pytest.raises(UsageError, match="is not pinned"):
        find_version({"name": "compass-1.2.3", "checkpoint": "some/model"})


@pytest.mark.parametrize("name", ["versions/1.0.1", "versions/compass-1.0.1", "mine/best"])
def test_mistyped_directory_is_not_resolved_as_a_hub_id(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "build_bare_spec", None)
    (tmp_path / "mine").mkdir()
    with pytest.raises(UnknownModel, match="no such directory"):
        find_version(name)


def test_corrupted_heads_file_is_rejected(tuned_directory, tmp_path):
    directory = shutil.copytree(tuned_directory, tmp_path / "v")
    content = bytearray((directory / HEADS_FILE).read_bytes())
    content[-2] ^= 1
    (directory / HEADS_FILE).write_bytes(content)
    with pytest.raises(UsageError, match="corrupted"):
        find_version(directory)


@pytest.mark.parametrize("weight", [torch.zeros(3, 5), torch.full((3, 64), torch.nan), None])
def test_invalid_head_weights_are_rejected_without_a_digest(tuned_directory, weight):
    version = find_version(tuned_directory)
    content = b"short" if weight is None else save(dict.fromkeys(version.spec.heads, weight))
    with pytest.raises(Unavailable, match=f"Invalid {HEADS_FILE}"):
        Model(Version(version.spec, {HEADS_FILE: content}))


def test_bundled_adapter_is_referenced_by_digest_and_any_other_is_copied(tmp_path):
    base = find_version("compass-1.0.0")
    tuned = tiny.build_tuned_version(base)
    tuned.write_directory(tmp_path / "v")
    assert {path.name for path in (tmp_path / "v").iterdir()} == {"version.json", HEADS_FILE}
    assert find_version(tmp_path / "v") == tuned == pickle.loads(pickle.dumps(tuned))
    assert len(pickle.dumps(tuned)) < 10_000
    assert (tuned.weights_key, tuned.is_head_only) == (base.weights_key, True)

    trained = Version(base.spec, {**base.files, ADAPTER_FILES[1]: b"other weights"})
    trained.write_directory(tmp_path / "w")
    assert all((tmp_path / "w" / name).exists() for name in ADAPTER_FILES)
    assert trained.weights_key != base.weights_key


def test_bundled_adapter_digests_are_unchanged():
    """Users' version directories reference these files by digest, so they must never change."""
    assert set(find_version("compass-1.0.0").file_digests.values()) == {
        "sha256:f579f9b1ae5231184f251e3030672605c073283ac2bd26abdfc39e50f5ac7d02",
        "sha256:5cd39e2a227990a0217458bb4f512b88b084cd5db0d65d6c66121830daf35227",
    }
    assert set(find_version("compass-1.2.0").file_digests.values()) == {
        "sha256:f579f9b1ae5231184f251e3030672605c073283ac2bd26abdfc39e50f5ac7d02",
        "sha256:662147bfaf433ddc705212bed2d6b4129d216a0c19645e56b227356de08d7efb",
    }


def test_unusable_gpu_raises_instead_of_falling_back_to_the_cpu_model(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("The driver is too old")))
    with pytest.raises(Unavailable, match="cannot use: The driver is too old"):
        find_version("compass-latest")
    assert hardware.select_device(1, device="cpu") == "cpu"
