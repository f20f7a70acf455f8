"""A local path, or an `s3://` or `gs://` URL, accessed through pyarrow's file systems."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from compass.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.fs import FileInfo, FileSystem

TEMP_SUFFIX = ".tmp"
_SCHEMES = ("s3", "gs")
_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]+)://(?P<path>.*)", re.DOTALL)
_BUCKET = re.compile(r"\w[\w.-]*")
_COPY_BUFFER_BYTES = 8 * 2**20
_TIMEOUT_S = 60  # the default of 3 s is too short for a copy, or on a node whose cores are busy


class Entry(NamedTuple):
    """A file or a directory, as it was when it was listed."""

    location: Location
    is_directory: bool
    size: int
    modification_time: int


@dataclass(frozen=True)
class Location:
    """It holds no credentials. Each process finds its own, in its environment."""

    scheme: str
    """Empty for a local path."""
    path: PurePosixPath
    """Absolute if local. Otherwise it starts with the bucket."""

    @classmethod
    def from_string(cls, text: str | Path) -> Location:
        if not (match := _URL.fullmatch(str(text))):
            return cls("", PurePosixPath(os.path.abspath(text)))  # noqa: PTH100 (keeps links)
        if (scheme := match["scheme"].lower()) not in _SCHEMES:
            raise UsageError(f"Expected a path, or an s3:// or gs:// URL (got {scheme}://).")
        if not _BUCKET.fullmatch(match["path"].partition("/")[0]):
            # The URL is omitted, because it may contain a secret.
            raise UsageError(f"Expected {scheme}://BUCKET/PATH, with no credentials in the URL.")
        return cls(scheme, PurePosixPath(match["path"]))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else str(self.path)

    def __truediv__(self, name: str) -> Location:
        return Location(self.scheme, self.path / name)

    @property
    def parent(self) -> Location:
        return Location(self.scheme, self.path.parent)

    def get_entry(self) -> Entry | None:
        """Return None if nothing exists here."""
        return self._convert_info(self._file_system.get_file_info(str(self.path)))

    def list_entries(self) -> list[Entry]:
        """Return the children of this directory, sorted by name."""
        from pyarrow.fs import FileSelector

        infos = self._file_system.get_file_info(FileSelector(str(self.path), allow_not_found=True))
        entries = filter(None, map(self._convert_info, infos))
        return sorted(entries, key=lambda entry: entry.location.path.name)

    def open_file(self) -> pa.NativeFile:
        return self._file_system.open_input_file(str(self.path))

    def read_bytes(self) -> bytes:
        with self.open_file() as file:
            return bytes(file.read())

    def download_file(self, path: Path) -> None:
        with self.open_file() as source, path.open("wb") as destination:
            shutil.copyfileobj(source, destination, _COPY_BUFFER_BYTES)

    @contextmanager
    def open_local_copy(self) -> Iterator[Path]:
        """Yield the path of a local file, or of a temporary download with the same name."""
        if not self.scheme:
            yield Path(self.path)
            return
        with TemporaryDirectory(prefix="compass-") as directory:
            self.download_file(path := Path(directory, self.path.name))
            yield path

    @contextmanager
    def write_atomically(self) -> Iterator[Any]:
        """Yield a binary stream, whose content replaces this file if the block succeeds.

        An upload also needs the temporary name, because pyarrow commits an interrupted one.
        """
        temporary = self.parent / f".{self.path.name}.{uuid.uuid4().hex}{TEMP_SUFFIX}"
        try:
            with self._file_system.open_output_stream(str(temporary.path), None) as stream:
                yield stream
            if not self.scheme:
                with Path(temporary.path).open("r+b") as file:
                    os.fsync(file.fileno())
            self._file_system.move(str(temporary.path), str(self.path))
        except BaseException:
            with suppress(OSError):
                temporary.delete_file()
            raise

    def write_bytes(self, content: bytes) -> None:
        with self.write_atomically() as stream:
            stream.write(content)

    def upload_file(self, path: Path) -> None:
        with path.open("rb") as source, self.write_atomically() as stream:
            shutil.copyfileobj(source, stream, _COPY_BUFFER_BYTES)

    def delete_file(self) -> None:
        with suppress(FileNotFoundError):
            self._file_system.delete_file(str(self.path))

    @property
    def _file_system(self) -> FileSystem:
        return open_file_system(self.scheme, self.path.parts[0])

    def _convert_info(self, info: FileInfo) -> Entry | None:
        from pyarrow.fs import FileType

        if info.type == FileType.NotFound:
            return None
        # S3 reports milliseconds in a listing, but only seconds for a single object.
        modification_time = (info.mtime_ns or 0) // (10**9 if self.scheme else 1)
        location = Location(self.scheme, PurePosixPath(info.path))
        return Entry(location, info.type == FileType.Directory, info.size or 0, modification_time)


def is_url(text: str | Path) -> bool:
    return bool(_URL.fullmatch(str(text)))


@cache
def open_file_system(scheme: str, bucket: str) -> FileSystem:
    from pyarrow import fs

    if not scheme:
        return fs.LocalFileSystem()
    if scheme == "gs":
        return fs.GcsFileSystem()
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        allow_delayed_open=True,  # a small file is one PUT, not a multipart upload
        connect_timeout=_TIMEOUT_S,
        request_timeout=_TIMEOUT_S,
    )
