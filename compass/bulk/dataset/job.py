"""The division of a table into parts, and the two steps that an executor runs for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from math import ceil

from compass.bulk.dataset.answerer import ChunkAnswerer
from compass.bulk.dataset.output import MANIFEST_FILE, PartFile
from compass.bulk.summary import RunSummary
from compass.data.storage.location import Location
from compass.data.storage.table import Chunk, FileSetTable
from compass.errors import UsageError

_MIN_DEFAULT_ROWS, _MAX_DEFAULT_ROWS = 500, 10_000
_TARGET_PART_COUNT = 64
_MAX_PART_BYTES = 32 * 2**20


def choose_part_rows(row_count: int) -> int:
    """A small table gets small parts, so that it still spreads over a cluster."""
    return min(_MAX_DEFAULT_ROWS, max(_MIN_DEFAULT_ROWS, row_count // _TARGET_PART_COUNT))


@dataclass(frozen=True)
class Part:
    index: int
    chunk: Chunk


class PartReader:
    """A part is a range of rows in one file. The division does not depend on the cluster."""

    def __init__(self, table: FileSetTable, part_rows: int) -> None:
        self._table = table
        self._part_rows = [
            max(1, min(part_rows, _MAX_PART_BYTES * row_count // max(1, byte_count)))
            for row_count, byte_count in zip(table.row_counts, table.byte_counts, strict=True)
        ]
        counts = (ceil(n / size) for n, size in zip(table.row_counts, self._part_rows, strict=True))
        self._part_offsets = list(accumulate(counts, initial=0))
        self.part_count = self._part_offsets[-1]
        self.pending_indices = set(range(self.part_count))

    def list_pending_files(self) -> list[int]:
        """Return the indices of the files that have a pending part."""
        ranges = enumerate(map(range, self._part_offsets, self._part_offsets[1:]))
        return [index for index, parts in ranges if not self.pending_indices.isdisjoint(parts)]

    def read_parts(self, file_index: int) -> Iterator[Part]:
        """Yield the pending parts of a file."""
        chunks = self._table.read_chunks(file_index, self._part_rows[file_index])
        for index, chunk in enumerate(chunks, self._part_offsets[file_index]):
            if index in self.pending_indices:
                yield Part(index, chunk)


@dataclass(frozen=True)
class PartWriter:
    answerer: ChunkAnswerer
    directory: Location
    run_id: str

    def write_part(self, part: Part) -> tuple[int, RunSummary]:
        """Answer and write `part`. It is idempotent, so an executor may retry it."""
        if not (self.directory / MANIFEST_FILE).get_entry():
            raise UsageError(
                f"{self.directory} is missing on this node. On a cluster, pass a URL or a shared "
                "file system as `output=`."
            )
        file = PartFile(self.directory, self.run_id, part.index)
        if file.exists() and not (summary := file.read_summary()).to_ask_again:
            summary.resumed = 0  # an earlier attempt in this run wrote it
            return part.index, summary
        table, summary, records = self.answerer.answer_chunk(part.chunk, file.read_records())
        file.write_table(table, summary, records)
        return part.index, summary
