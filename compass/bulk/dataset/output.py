"""The output directory. A part is written atomically, so one that exists is finished."""

import json
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict, PositiveInt, TypeAdapter, ValidationError

from compass.bulk.checkpoint import Record
from compass.bulk.fingerprint import RunFingerprint
from compass.bulk.summary import RunSummary
from compass.data.formats import parquet
from compass.data.formats.atomic import get_max_mode
from compass.data.formats.directory import INCOMPLETE_MARKER
from compass.data.storage.location import TEMP_SUFFIX, Entry, Location
from compass.errors import Unavailable, UsageError

MANIFEST_FILE, SUCCESS_FILE = "_compass.json", "_SUCCESS"
_PART_FILE = re.compile(r"part-\d+-[0-9a-f]{8}\.parquet")
_RECORDS_FILE = re.compile(rf"_{_PART_FILE.pattern}\.json")
_TEMP_FILE = re.compile(rf"\.(_?part-|_compass|_SUCCESS).*{re.escape(TEMP_SUFFIX)}")
_MARKER_TEXT = b"This dataset is unfinished. Repeat its `compass run` command to resume it.\n"
_SUMMARY_ADAPTER = TypeAdapter(RunSummary)


class Manifest(BaseModel):
    """Everything that determines the parts. The field names are serialized."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["compass-dataset"] = "compass-dataset"
    format_version: Literal[1] = 1
    part_rows: PositiveInt
    run_id: str
    """In the name of every part, so that two runs never count each other's parts as finished."""
    run: RunFingerprint


class DatasetOutput:
    def __init__(self, directory: Location) -> None:
        self.directory = directory

    def read_manifest(self) -> Manifest | None:
        """Return None if no run has started. Raise if the directory has unrelated content."""
        entry = self.directory.get_entry()
        if entry and not entry.is_directory:
            raise UsageError(f"{self.directory} is a file. Pass a directory as `output=`.")
        names = self.list_names()
        if MANIFEST_FILE not in names:
            if any(n != INCOMPLETE_MARKER and not _TEMP_FILE.fullmatch(n) for n in names):
                raise UsageError(
                    f"{self.directory} has files that `compass run` did not write. "
                    "Pass a new or empty directory as `output=`."
                )
            return None
        location = self.directory / MANIFEST_FILE
        try:
            return Manifest.model_validate_json(location.read_bytes())
        except ValidationError:
            raise UsageError(
                f"{location} is corrupt, or is from a later release. Name another output."
            ) from None

    def list_names(self) -> set[str]:
        return {entry.location.path.name for entry in self.directory.list_entries()}

    def start_run(self, manifest: Manifest, sources: Sequence[Entry]) -> None:
        """The parts of an earlier run become stale."""
        if not self.directory.scheme:
            _create_directory(Path(self.directory.path), sources)
        self.mark_incomplete()
        (self.directory / MANIFEST_FILE).write_bytes(manifest.model_dump_json(indent=2).encode())

    def mark_incomplete(self) -> None:
        (self.directory / INCOMPLETE_MARKER).write_bytes(_MARKER_TEXT)
        (self.directory / SUCCESS_FILE).delete_file()

    def delete_stale_files(self, parts: Sequence[PartFile]) -> None:
        """Delete temporary files, and the files of every part but `parts`."""
        expected = {name for part in parts for name in (part.name, part.records_name)}
        for name in self.list_names() - expected:
            if any(regex.fullmatch(name) for regex in (_PART_FILE, _RECORDS_FILE, _TEMP_FILE)):
                (self.directory / name).delete_file()

    def mark_complete(self, manifest: Manifest, parts: Sequence[PartFile]) -> None:
        if self.read_manifest() != manifest:
            raise UsageError(f"Another run has replaced this one in {self.directory}.")
        if missing_count := len({part.name for part in parts} - self.list_names()):
            raise Unavailable(f"{missing_count} parts are missing from {self.directory}.")
        self.delete_stale_files(parts)
        (self.directory / INCOMPLETE_MARKER).delete_file()
        (self.directory / SUCCESS_FILE).write_bytes(b"")


class PartFile:
    """The part's summary is in its footer. If rows can be retried, its records are beside it."""

    def __init__(self, directory: Location, run_id: str, index: int) -> None:
        self._directory, self.name = directory, f"part-{index:08}-{run_id}.parquet"
        self.records_name = f"_{self.name}.json"

    def read_summary(self) -> RunSummary:
        """The rows that need no retry count as resumed."""
        location = self._directory / self.name
        with location.open_file() as source, parquet.open_file(source, location) as file:
            text = (file.metadata.metadata or {}).get(parquet.SUMMARY_KEY.encode())
        if text is None:
            raise UsageError(f"{location} was rewritten by another program. Name another output.")
        summary = _SUMMARY_ADAPTER.validate_python(json.loads(text))
        summary.resumed = summary.rows - summary.to_ask_again
        return summary

    def exists(self) -> bool:
        return (self._directory / self.name).get_entry() is not None

    def read_records(self) -> list[Record]:
        location = self._directory / self.records_name
        return json.loads(location.read_bytes()) if location.get_entry() else []

    def write_table(self, table: pa.Table, summary: RunSummary, records: list[Record]) -> None:
        records_location = self._directory / self.records_name
        if summary.to_ask_again:
            records_location.write_bytes(json.dumps(records).encode())
        with (
            (self._directory / self.name).write_atomically() as stream,
            pq.ParquetWriter(stream, table.schema) as writer,
        ):
            writer.write_table(table)
            writer.add_key_value_metadata({parquet.SUMMARY_KEY: json.dumps(asdict(summary))})
        if not summary.to_ask_again:
            records_location.delete_file()


def _create_directory(directory: Path, sources: Sequence[Entry]) -> None:
    """A new directory is no more permissive than any local source."""
    if directory.exists():
        return
    directory.mkdir(parents=True)
    status = directory.stat()
    mode = stat.S_IMODE(status.st_mode)
    for source in (entry.location for entry in sources if not entry.location.scheme):
        file_mode = get_max_mode(Path(source.path).stat(), status.st_gid)
        mode &= file_mode | (file_mode & 0o444) >> 2 | stat.S_ISGID  # read implies search
    with suppress(PermissionError):  # some file systems do not support modes
        directory.chmod(mode)
