"""Pin and download checkpoints. Code and pickled weights are never downloaded."""

import errno
import re
from contextlib import suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_cached_repo_tree, snapshot_download

from compass.errors import Unavailable
from compass.versions.checkpoint import ADAPTER_CONFIG, Checkpoint
from compass.versions.spec import BARE_NAME, Source, VersionSpec

_CONFIG_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model"]
_IGNORE_PATTERNS = ["onnx/*", "runs/*", "original/*"]
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_COMMIT = re.compile(r"[0-9a-f]{7,40}")
_MAX_TIMEOUT_S = 86_400


def download_checkpoint(source: Source) -> Path:
    """Return a directory with the checkpoint's weights. A cached commit needs no network."""
    checkpoint = inspect_checkpoint(source)
    if not _is_local(source) and (weight_files := checkpoint.weight_files):
        download_files(source.checkpoint, checkpoint.directory.name, weight_files)
    return checkpoint.directory


def inspect_checkpoint(source: Source) -> Checkpoint:
    """Return the checkpoint that `source` pins, downloading only its config files."""
    if not _is_local(source):
        if not _COMMIT.fullmatch(source.revision or ""):
            raise Unavailable(
                f"checkpoint={source.checkpoint!r} is not a local directory, and a hub id needs a "
                f"commit hash as its revision (got {source.revision!r})."
            )
        return download_files(source.checkpoint, source.revision, _CONFIG_PATTERNS)
    directory = Path(source.checkpoint).resolve()
    try:
        checkpoint = Checkpoint(directory, _list_file_names(directory))
        has_changed = source.digest and source.digest != checkpoint.compute_digest()
    except OSError as error:
        raise Unavailable(f"Cannot read the checkpoint directory {directory}: {error}") from None
    if has_changed:
        raise Unavailable(
            f"The files in {directory} do not match the version's digest={source.digest!r}. "
            "Restore them, or create a new version from the changed files."
        )
    return checkpoint


def get_base_source(spec: VersionSpec) -> Source | None:
    """Return the base of an adapter-only checkpoint, or None for a checkpoint with weights."""
    if not (checkpoint := inspect_checkpoint(spec)).is_adapter_only:
        return None
    base = spec.base_checkpoint or _read_base_source(checkpoint)
    if not _is_local(base) and not _COMMIT.fullmatch(base.revision or ""):
        raise Unavailable(
            f"The checkpoint is adapter-only, and its base {base.checkpoint} is not pinned. "
            "Set base_checkpoint to that checkpoint, with a commit hash as its revision."
        )
    return base


def inspect_checkpoints(spec: VersionSpec) -> list[Checkpoint]:
    """Return the version's checkpoint, followed by its base if it is adapter-only."""
    return [inspect_checkpoint(source) for source in (spec, get_base_source(spec)) if source]


def pin_source[SourceT: Source](source: SourceT) -> SourceT:
    """Return a copy of `source` with the directory's current digest or the hub id's commit.

    A `VersionSpec`'s adapter and base are pinned too. An existing pin is verified and kept.
    """
    pins: dict[str, Any]
    if _is_local(source):
        checkpoint = inspect_checkpoint(source)
        pins = {"checkpoint": str(checkpoint.directory), "digest": checkpoint.compute_digest()}
    elif _HUB_ID.fullmatch(source.checkpoint):
        checkpoint = download_files(source.checkpoint, source.revision, _CONFIG_PATTERNS)
        pins = {"revision": checkpoint.directory.name}
    else:
        raise Unavailable(f"checkpoint={source.checkpoint!r} is neither a directory nor a hub id.")
    if isinstance(source, VersionSpec):
        if isinstance(source.adapter, Source):
            pins["adapter"] = pin_source(source.adapter)
        if checkpoint.is_adapter_only:
            base = source.base_checkpoint or _read_base_source(checkpoint)
            pins["base_checkpoint"] = pin_source(base)
    return source.model_copy(update=pins)


def build_bare_spec(reference: str) -> VersionSpec:
    """Pin a checkpoint directory or `owner/name[@revision]`, and detect its prompt format."""
    name, revision = (reference, "") if Path(reference).is_dir() else reference.partition("@")[::2]
    spec = pin_source(VersionSpec(name=BARE_NAME, checkpoint=name, revision=revision or None))
    detected_formats = (c.format for c in inspect_checkpoints(spec) if c.format != "chat")
    description = f"The checkpoint {Path(spec.checkpoint).name}, as it is."
    fields = {"format": next(detected_formats, "chat"), "release_date": date.today()}
    return spec.model_copy(update=fields | {"description": description})


def _is_local(source: Source) -> bool:
    """A hub id with a revision takes precedence over a directory of the same name."""
    is_remote = source.revision and _HUB_ID.fullmatch(source.checkpoint)
    return not is_remote and Path(source.checkpoint).is_dir()


def _list_file_names(directory: Path) -> frozenset[str]:
    return frozenset(path.name for path in directory.iterdir())


def _read_base_source(adapter: Checkpoint) -> Source:
    config = adapter.read_json(ADAPTER_CONFIG)
    if not (name := config.get("base_model_name_or_path")):
        raise Unavailable(f"{adapter.directory / ADAPTER_CONFIG} has no base_model_name_or_path.")
    return Source(checkpoint=name, revision=config.get("revision"))


def download_files(hub_id: str, revision: str | None, patterns: list[str]) -> Checkpoint:
    """Download the files that match `patterns` to the model cache, and verify their sizes."""
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # The client passes this timeout to epoll, which overflows at 2**31 ms.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    try:
        snapshot = Path(_download_snapshot(hub_id, revision, patterns))
    except Exception as error:  # hub, transport and operating system errors have no common base
        raise Unavailable(f"{hub_id} could not be downloaded: {_describe_cause(error)}") from error
    sizes = _get_expected_sizes(hub_id, snapshot.name)
    for name, size in sizes.items():
        if (path := snapshot / name).is_file() and path.stat().st_size != size:
            raise Unavailable(
                f"The model cache is corrupted: {name} of {hub_id} has {path.stat().st_size} "
                f"bytes, expected {size}. Delete {path.resolve()} to download it again."
            )
    return Checkpoint(snapshot, _list_file_names(snapshot) | {n for n in sizes if "/" not in n})


def _download_snapshot(hub_id: str, revision: str | None, patterns: list[str]) -> str:
    filters = {"allow_patterns": patterns, "ignore_patterns": _IGNORE_PATTERNS}
    download = partial(snapshot_download, hub_id, revision=revision, **filters)
    # With the commit's file list cached, the client can detect an incomplete snapshot offline.
    if revision and _COMMIT.fullmatch(revision) and _get_expected_sizes(hub_id, revision):
        with suppress(errors.LocalEntryNotFoundError):
            return str(download(local_files_only=True))
    return str(download())


def _get_expected_sizes(hub_id: str, commit: str) -> dict[str, int]:
    """Return the size of every file in `commit`, or an empty dict if its list is not cached."""
    try:
        return {file.path: file.size for file in get_cached_repo_tree(hub_id, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _describe_cause(error: BaseException) -> str:
    """Return the root cause in one line. The client wraps most causes in generic network advice."""
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated. Request access on its hub page, and set HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such repository. If it is private, set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision."
    if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
        return (
            f"the model cache, {constants.HF_HUB_CACHE}, is not writable ({error.strerror}). "
            "Set HF_HOME to a writable directory."
        )
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _describe_cause(error.__cause__)
    first_line = str(error).strip().partition("\n")[0]
    return f"the request to the hub failed with {type(error).__name__}: {first_line}"
