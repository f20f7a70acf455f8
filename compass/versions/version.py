"""The `Version` class, and the resolution of a name, a path or a hub id to a version."""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from compass.contract.request import LATEST, is_jev_model
from compass.contract.tuned import TunedQuestion
from compass.errors import UnknownModel, UsageError
from compass.versions import format_1
from compass.versions.directory import (
    ADAPTER_FILES,
    CATALOGUE_DIRECTORY,
    FALLBACK_PREFIX,
    SPEC_FILE,
    compute_digest,
    list_required_files,
    load_catalogue_files,
    read_pinned_file,
    write_directory_atomically,
)
from compass.versions.spec import FORMAT_VERSION, NAME_PATTERN, VersionSpec, sort_newest_first

LATEST_CANDIDATES = ("compass-2.0.0", "compass-1.6.0")
"""In order of preference. Latest is the first that fits the GPU's memory, or else the last."""

_WEIGHTS_FIELDS = {"checkpoint", "revision", "digest", "base_checkpoint", "adapter", "format"}
_FORMAT_3_FIELDS = {"encoder", "similarity", "narrows_paths", "fallback"}
_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>[\w.-]+)(@[\w.-]+)?")
_VERSION_NUMBER = re.compile(r"(compass-|v)?\d+(\.\d+)+")


@dataclass(frozen=True)
class Version:
    """A spec with the contents of its files, so that it can be pickled to any node."""

    spec: VersionSpec
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if missing := [name for name in list_required_files(self.spec) if name not in self.files]:
            raise UsageError(f"{self.spec.name} is missing the file {missing[0]}.")

    @cached_property
    def tuned(self) -> list[TunedQuestion]:
        """The metadata of each question that has a head."""
        return [head.to_tuned_question(key) for key, head in self.spec.heads.items()]

    @cached_property
    def file_digests(self) -> dict[str, str]:
        return {name: compute_digest(content) for name, content in sorted(self.files.items())}

    @cached_property
    def weights_key(self) -> str:
        """A digest that is equal for versions that differ only in heads and temperatures."""
        spec = self.spec
        if not spec.revision and not spec.digest:
            from compass.versions.hub import pin_source

            spec = pin_source(spec)
        weights = spec.model_dump(include=_WEIGHTS_FIELDS)
        return _hash_json([weights, [self.file_digests.get(name) for name in ADAPTER_FILES]])

    @cached_property
    def digest(self) -> str:
        """A digest of everything that determines the version's answers."""
        tuning = self.spec.model_dump(mode="json", include={"temperatures", "heads"})
        tuning |= self.spec.model_dump(mode="json", include=_FORMAT_3_FIELDS, exclude_defaults=True)
        return _hash_json([self.weights_key, tuning, self.file_digests])

    @cached_property
    def local_fallback(self) -> Version | None:
        """The version to which a cascade escalates, unless that is on a server."""
        if not (self.spec.fallback and (spec := self.spec.fallback.version)):
            return None
        names = list_required_files(spec)
        return Version(spec, {name: self.files[FALLBACK_PREFIX + name] for name in names})

    @property
    def fallback_digest(self) -> str | None:
        return self.local_fallback.digest if self.local_fallback else None

    @property
    def is_head_only(self) -> bool:
        """Whether it only adds heads or temperatures to the weights of another version."""
        is_base = self.spec.name in list_catalogue() or ADAPTER_FILES[0] in self.stored_files
        return bool(self.spec.heads or (self.spec.temperatures and not is_base))

    def matches_format_1_digest(self, digest: str) -> bool:
        return format_1.matches_digest(self.spec, self.files, digest)

    @classmethod
    def from_directory(cls, directory: Path) -> Version:
        try:
            fields = json.loads((directory / SPEC_FILE).read_bytes())
            number = fields.get("format_version") if isinstance(fields, dict) else None
            if number not in range(1, FORMAT_VERSION + 1):
                raise UsageError(
                    f"{directory / SPEC_FILE} has format_version {number}, and this release of "
                    f"Compass supports 1 to {FORMAT_VERSION}."
                )
            digests = dict(fields.pop("files", {}))
            names = list_required_files(spec := parse_spec(fields))
            return cls(spec, {n: read_pinned_file(directory, n, digests.get(n)) for n in names})
        except (OSError, TypeError, ValueError) as error:
            raise UsageError(f"{directory} is not a valid version directory: {error}") from None

    def write_directory(self, directory: Path) -> None:
        fields = self.spec.model_dump(mode="json", exclude_none=True) | {"files": self.file_digests}
        spec_file = {SPEC_FILE: (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode()}
        write_directory_atomically(directory, spec_file | self.stored_files)

    def __reduce__(self) -> tuple[Any, ...]:
        """Every node has the catalogue, so its files are not pickled."""
        return _restore_version, (self.spec, self.stored_files, self.file_digests)

    @property
    def stored_files(self) -> dict[str, bytes]:
        """`files`, omitting each adapter of which the catalogue has both files."""
        omitted_names = []
        for names in ([prefix + n for n in ADAPTER_FILES] for prefix in ("", FALLBACK_PREFIX)):
            if set(map(self.file_digests.get, names)) <= set(load_catalogue_files()):
                omitted_names += names
        return {name: content for name, content in self.files.items() if name not in omitted_names}


def _restore_version(spec: VersionSpec, files: dict[str, Any], digests: dict[str, str]) -> Version:
    catalogue_files = {n: load_catalogue_files()[d] for n, d in digests.items() if n not in files}
    return Version(spec, files | catalogue_files)


def _hash_json(value: Any) -> str:
    return compute_digest(json.dumps(value).encode())


def check_name(name: str, base: VersionSpec) -> None:
    """Validate `name` for a new version that is derived from `base`."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise UsageError(f"A version's name has the form compass-X.Y.Z (got {name!r}).")
    if name == base.name:
        raise UsageError(f"{name} is the name of the base version. Choose another name.")
    if name in list_catalogue():
        raise UsageError(
            f"{name} is the name of a catalogue version. Choose another name: the catalogue never "
            "uses one whose last number is above 0, such as compass-1.6.1."
        )


def parse_spec(fields: Mapping[str, Any]) -> VersionSpec:
    if fields.get("format_version") == 1:
        fields = format_1.migrate_fields(fields)
    if fields.get("format_version") == 2:
        fields = {**fields, "format_version": 3}
    try:
        return VersionSpec.model_validate(fields)
    except ValidationError as error:
        details = error.errors()[0]
        field_path = ".".join(map(str, details["loc"]))
        raise UsageError(f"The version's {field_path} is invalid: {details['msg']}.") from None


def list_catalogue() -> list[str]:
    """Return the names of the versions that ship with Compass, newest first."""
    return sort_newest_first(p.parent.name for p in CATALOGUE_DIRECTORY.glob(f"*/{SPEC_FILE}"))


def load_catalogue_version(name: str) -> Version:
    return Version.from_directory(CATALOGUE_DIRECTORY / name)


def find_version(reference: Version | str | Path | Mapping[str, Any]) -> Version:
    """Resolve a spec, a catalogue name, a version directory, or a bare checkpoint.

    A bare checkpoint is a directory or `owner/name[@commit]`, and is named compass-0.0.0.
    """
    if isinstance(reference, Version):
        return reference
    if isinstance(reference, Mapping):
        spec = parse_spec({key: value for key, value in reference.items() if key != "files"})
        if not spec.revision and not Path(spec.checkpoint).is_dir():
            raise UsageError(
                f"{spec.name} is not pinned: {spec.checkpoint} is not local and has no revision."
            )
        return Version(spec)
    if reference == LATEST or is_jev_model(reference):
        from compass.hardware import get_gpu_memory_gb

        *preferred, fallback = map(load_catalogue_version, LATEST_CANDIDATES)
        candidates = (v for v in preferred if get_gpu_memory_gb() > (v.spec.gpu_memory_gb or 0))
        return next(candidates, fallback)
    if reference in list_catalogue():
        _check_not_shadowed(str(reference))
        return load_catalogue_version(str(reference))
    path = Path(reference).expanduser()
    is_checkpoint = any((path / name).exists() for name in ("config.json", "adapter_config.json"))
    if path.is_dir() and not is_checkpoint:
        return Version.from_directory(path)
    if path.is_dir() or _is_hub_id(reference):
        from compass.versions.hub import build_bare_spec

        return Version(build_bare_spec(str(path)))
    raise UnknownModel(
        f"Unknown model {reprlib.repr(str(reference))}: no such directory. Expected one of "
        f"{', '.join(list_catalogue())}, a version or checkpoint directory, or a hub id."
    )


def _check_not_shadowed(name: str) -> None:
    """A directory may have had `name` before the catalogue did, and been loaded by that name."""
    if not (path := Path(name, SPEC_FILE)).is_file():
        return
    if path.read_bytes() != (CATALOGUE_DIRECTORY / path).read_bytes():
        raise UsageError(
            f"{name} is ambiguous: it names a catalogue version and a directory in {Path.cwd()}. "
            f"Pass ./{name} for the directory, or rename the directory to use the catalogue's."
        )


def _is_hub_id(reference: str | Path) -> bool:
    """`versions/1.2.1` also matches a hub id, but a mistyped path must not start a download.

    A revision, as in `owner/name@main`, marks the reference as a hub id.
    """
    if not isinstance(reference, str) or not (match := _HUB_ID.fullmatch(reference)):
        return False
    is_path_like = Path(match["owner"]).is_dir() or _VERSION_NUMBER.fullmatch(match["name"])
    return "@" in reference or not is_path_like
