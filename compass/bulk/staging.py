"""Gives a single-file run local paths, where its input is a glob or a URL, or its output a URL."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from compass.bulk.summary import RunSummary
from compass.data.storage.file_set import FileSet, has_wildcard
from compass.data.storage.location import Location, is_url
from compass.errors import UsageError
from compass.versions.cache import get_cache_directory

type LocalRun = Callable[[Path, Path, Callable[[], None] | None], RunSummary]
"""Takes the input, the output, and the `upload_output` of `run_file`."""


def run_staged(source: str, output: str, run_locally: LocalRun) -> RunSummary:
    """Messages and the summary name `source` and `output`, not their local copies."""
    input_path, output_path, upload_output = Path(source), Path(output), None
    original_names: dict[str, str] = {}

    def restore_names(text: str) -> str:
        # The resume file has no other name.
        pattern = rf"({'|'.join(map(re.escape, original_names))})(?!\S*\.resume)"
        return (
            re.sub(pattern, lambda match: original_names[match[1]], text)
            if original_names
            else text
        )

    with ExitStack() as stack:
        if is_url(source) or (has_wildcard(source) and not input_path.exists()):
            file_set = FileSet.from_string(source)
            if file_set.would_select(Location.from_string(output)):
                raise UsageError(f"{output} would be read as input. Pass another `output=`.")
            input_path = stack.enter_context(_stage_input(file_set))
            original_names = {f"{input_path}/": f"{file_set.root}/", str(input_path): source}
        if is_url(output):
            staged = _StagedOutput(Location.from_string(output))
            output_path, upload_output = staged.path, staged.upload_files
            original_names[f"{output_path.parent}/"] = f"{staged.location.parent}/"
            stack.callback(staged.delete_files)
        try:
            summary = run_locally(input_path, output_path, upload_output)
        except UsageError as error:
            error.args = (restore_names(str(error)),)
            raise
    summary.output = restore_names(summary.output)
    summary.first_error = summary.first_error and restore_names(summary.first_error)
    summary.least_sure = summary.least_sure and restore_names(summary.least_sure)
    return summary


@contextmanager
def _stage_input(file_set: FileSet) -> Iterator[Path]:
    """Yield a temporary file or directory, with downloads or links under their relative paths."""
    with TemporaryDirectory(prefix="compass-") as temp_directory:
        root = Path(temp_directory, file_set.root.path.name)
        for file in file_set.files:
            path = root / file_set.get_relative_path(file)
            if ".." in path.parts:
                raise UsageError(f"{file.location} has '..' in its key. Rename it.")
            path.parent.mkdir(parents=True, exist_ok=True)
            if file.location.scheme:
                file.location.download_file(path)
            else:
                path.symlink_to(file.location.path)
        yield path if file_set.is_single_file else root


class _StagedOutput:
    """A local mirror of an output URL and its related files. The resume file stays in it."""

    def __init__(self, location: Location) -> None:
        key = hashlib.sha256(str(location).encode()).hexdigest()[:16]
        self.location, self.path = (
            location,
            get_cache_directory() / "runs" / key / location.path.name,
        )
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.delete_files()
        suffix = self.path.suffix
        for path in (self.path, self.path.with_suffix(f".least-sure{suffix}")):
            if (entry := (location.parent / path.name).get_entry()) and entry.is_directory:
                raise UsageError(f"{entry.location} is not a file. Pass a file as `output=`.")
            if entry:
                entry.location.download_file(path)
            # A placeholder for each numbered backup, so that a new one takes a free name.
            for backup in (path.with_suffix(f".{number}{suffix}") for number in count(1)):
                if not (location.parent / backup.name).get_entry():
                    break
                backup.touch()
        self._downloaded = {path: path.stat().st_ino for path in self._list_files()}

    def upload_files(self) -> None:
        """Upload the files that the run created or replaced, backups first."""
        for path in sorted(self._list_files(), key=lambda path: not path.stem[-1].isdigit()):
            if self._downloaded.get(path) != path.stat().st_ino:
                (self.location.parent / path.name).upload_file(path)

    def delete_files(self) -> None:
        for path in self._list_files():
            path.unlink()

    def _list_files(self) -> list[Path]:
        return [path for path in self.path.parent.iterdir() if path.suffix == self.path.suffix]
