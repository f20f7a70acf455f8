"""The resume file: a run's fingerprint, then one record for each finished row."""

from array import array
from collections.abc import Iterable
from typing import Any

from compass.bulk.fingerprint import RunFingerprint
from compass.contract.response import Response
from compass.data.formats.append_log import AppendOnlyLog
from compass.errors import CompassError, ModelError

type Record = dict[str, Any]
"""The 1-based `row`, and either `answers`, `input_tokens` and `cleared`, or `error`."""


def build_record(result: Response | CompassError) -> Record:
    if isinstance(result, CompassError):
        fields = {"error": result.format_body()["error"]}
    else:
        fields = result.model_dump(include={"answers"})
        fields["input_tokens"] = result.usage.input_tokens
        fields["cleared"] = [n for n, a in result.answers.items() if a.clears_threshold]
    return fields


def is_retryable(record: Record) -> bool:
    return bool(record.get("error", {}).get("type") == ModelError.error_type)


class RunCheckpoint:
    """A retried row gets a second record, which supersedes its first."""

    def __init__(self, log: AppendOnlyLog) -> None:
        self._log, self.path = log, log.path
        self.fingerprint = RunFingerprint.from_header(log.header, log.path) if log.header else None
        self._clear_index()
        for offset, record in log.iter_records():
            self._index_record(offset, record)

    @property
    def row_count(self) -> int:
        """Rows 1 to `row_count` each have a record."""
        return len(self._offsets)

    @property
    def done_count(self) -> int:
        return self.row_count - len(self.retryable_rows)

    def start_run(self, fingerprint: RunFingerprint) -> None:
        self._log.reset(fingerprint.model_dump())
        self.fingerprint = fingerprint
        self._clear_index()

    def is_pending(self, row_number: int) -> bool:
        return row_number > self.row_count or row_number in self.retryable_rows

    def add_result(self, row_number: int, result: Response | CompassError) -> None:
        self._append_record({"row": row_number, **build_record(result)})

    def add_output_digests(self, digests: Iterable[str]) -> None:
        self._append_record({"outputs": list(digests)})

    def read_record(self, row_number: int) -> Record:
        return self._log.read_record(self._offsets[row_number - 1])

    def _append_record(self, record: Record) -> None:
        self._index_record(self._log.append(record), record)

    def _clear_index(self) -> None:
        self._offsets = array("Q")
        self.retryable_rows: set[int] = set()
        """The rows that failed with a server-side error, such as a 500 or a 504."""
        self.output_digests: set[str] = set()
        """Of the files that this run wrote, which it may replace."""

    def _index_record(self, offset: int, record: Record) -> None:
        self.output_digests.update(record.get("outputs", ()))
        row_number = record.get("row")
        if not isinstance(row_number, int) or not 1 <= row_number <= self.row_count + 1:
            return
        if row_number > self.row_count:
            self._offsets.append(offset)
        else:
            self._offsets[row_number - 1] = offset
        if is_retryable(record):
            self.retryable_rows.add(row_number)
        else:
            self.retryable_rows.discard(row_number)
