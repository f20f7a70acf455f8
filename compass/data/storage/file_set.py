"""The files that a path, a directory or a glob selects."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from compass.data.formats.directory import is_data_entry, parse_partitions
from compass.data.storage.location import Entry, Location
from compass.errors import UsageError

_WILDCARD = re.compile(r"[*?[]")

type _Patterns = set[tuple[str, ...]]
"""The ways in which a glob may continue. The empty tuple matches everything below."""


@dataclass(frozen=True)
class FileSet:
    name: str
    """The user's spelling, for messages."""
    root: Location
    """The directory below which Hive partitions are read."""
    pattern: tuple[str, ...]
    files: list[Entry]
    """In the order of their paths."""
    is_single_file: bool = False

    @classmethod
    def from_string(cls, text: str | Path) -> FileSet:
        """A file or directory that exists takes precedence over a glob of the same spelling."""
        root, pattern = Location.from_string(text), tuple[str, ...]()
        entry = root.get_entry()
        if entry and not entry.is_directory:
            return cls(str(text), root.parent, (), [entry], is_single_file=True)
        while entry is None and has_wildcard(root.path):
            root, pattern = root.parent, (root.path.name, *pattern)
            entry = root.get_entry()
        if entry is None:
            raise UsageError(f"{root if pattern else text} does not exist.")
        if not (files := list(_iter_files(root, {pattern})) if entry.is_directory else []):
            raise UsageError(f"{text} {'matches' if pattern else 'has'} no files.")
        return cls(str(text), root, pattern, files)

    def get_relative_path(self, file: Entry) -> PurePosixPath:
        return file.location.path.relative_to(self.root.path)

    def get_partitions(self, file: Entry) -> dict[str, str | None]:
        return parse_partitions(self.root.path, file.location.path)

    def compute_digest(self) -> str:
        """Covers each file's path, size and modification time, so that no content is read."""
        listing = [
            (str(self.get_relative_path(f)), f.size, f.modification_time) for f in self.files
        ]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()

    def would_select(self, file: Location) -> bool:
        """Whether `file`, once it exists, is among the files."""
        if file.scheme != self.root.scheme:
            return False
        path, root = _resolve_links(file), _resolve_links(self.root)
        if self.is_single_file:
            return path == _resolve_links(self.files[0].location)
        if not path.is_relative_to(root):
            return False
        patterns = {self.pattern}
        for name in path.relative_to(root).parts:
            patterns = _match_name(patterns, name)
        return () in patterns


def has_wildcard(path: object) -> bool:
    return bool(_WILDCARD.search(str(path)))


def _resolve_links(location: Location) -> PurePosixPath:
    return location.path if location.scheme else PurePosixPath(Path(location.path).resolve())


def _iter_files(directory: Location, patterns: _Patterns) -> Iterator[Entry]:
    """List only the directories that can contain a match."""
    for entry in directory.list_entries():
        name = entry.location.path.name
        if is_data_entry(directory, name) and (remaining := _match_name(patterns, name)):
            if entry.is_directory:
                yield from _iter_files(entry.location, remaining)
            elif () in remaining:
                yield entry


def _match_name(patterns: _Patterns, name: str) -> _Patterns:
    """Return the patterns that remain after the path segment `name`."""
    remaining: _Patterns = set()
    for pattern in patterns:
        if not pattern or pattern[0] == "**":
            remaining |= {pattern} | (_match_name({pattern[1:]}, name) if pattern else set())
        elif fnmatchcase(name, pattern[0]):
            remaining.add(pattern[1:])
    return remaining
