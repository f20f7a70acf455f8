"""Read and write the files of a version directory, which `version.json` pins by digest."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from compass.errors import UsageError
from compass.versions.spec import VersionSpec

SPEC_FILE = "version.json"
HEADS_FILE = "heads.safetensors"
ADAPTER_FILES = ("adapter/adapter_config.json", "adapter/adapter_model.safetensors")
FALLBACK_PREFIX = "fallback/"
CATALOGUE_DIRECTORY = Path(__file__).with_name("catalogue")


def list_required_files(spec: VersionSpec) -> list[str]:
    """Return the files that `spec` requires in addition to `version.json`."""
    names = list(ADAPTER_FILES) if spec.adapter == "adapter" else []
    if any(head.feature or head.has_gate for head in spec.heads.values()):
        names.append(HEADS_FILE)
    if spec.fallback and spec.fallback.version:
        names += [FALLBACK_PREFIX + name for name in list_required_files(spec.fallback.version)]
    return names


def compute_digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@cache
def load_catalogue_files() -> dict[str, bytes]:
    """Return the catalogue's adapter files by digest. Version directories only reference them."""
    paths = (path for name in ADAPTER_FILES for path in CATALOGUE_DIRECTORY.glob(f"*/{name}"))
    return {compute_digest(content): content for content in map(Path.read_bytes, paths)}


def read_pinned_file(directory: Path, name: str, digest: str | None) -> bytes:
    """Read `name` from `directory`, or else from the catalogue. Format 1 has no `digest`."""
    path = directory / name
    if digest and not path.exists() and digest in load_catalogue_files():
        return load_catalogue_files()[digest]
    content = path.read_bytes()
    if digest and compute_digest(content) != digest:
        raise UsageError(
            f"{path} is corrupted or was replaced: its digest does not match the one in "
            f"{SPEC_FILE}. Restore it from a backup."
        )
    return content


def write_directory_atomically(directory: Path, contents: Mapping[str, bytes]) -> None:
    check_output_directory(directory)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{directory.name}-", dir=directory.parent) as parent:
        staging_directory = Path(parent, "version")
        write_files(staging_directory, contents)
        staging_directory.rename(directory)


def write_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with (directory / name).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def check_output_directory(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} already exists. Versions are immutable: choose a new directory.")
