"""Answers a chunk of rows, on any machine, with the row handling of a single-file run."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa

from compass.bulk.checkpoint import Record, build_record, is_retryable
from compass.bulk.results import ResultBuilder
from compass.bulk.summary import RunSummary
from compass.bulk.writer import OutputWriter
from compass.data.storage.table import Chunk
from compass.data.tables.requests import RequestSource
from compass.deciders.base import Decider
from compass.deciders.pinned import PinnedModel
from compass.runtime.settings import Settings


class ChunkAnswerer:
    """The constructor makes every decision that depends on the whole table.

    It is picklable until its first chunk, which loads the model with `settings`.
    """

    def __init__(self, requests: RequestSource, model: PinnedModel, allow_untuned: bool) -> None:
        self.model, self.settings, self._requests = model, Settings(), requests
        self._builder = ResultBuilder(requests, model.tuned)
        if not allow_untuned:
            self._builder.check_wording()
        self._writer = OutputWriter(".parquet", requests, self._builder)
        self._decider: Decider | None = None

    def answer_chunk(
        self, chunk: Chunk, previous_records: Sequence[Record] = ()
    ) -> tuple[pa.Table, RunSummary, list[Record]]:
        """Of `previous_records`, one for each row, only the retryable ones are asked again."""
        rows = chunk.list_rows(self._requests.table.path)
        records = list(previous_records) or [{}] * len(rows)
        pending = [i for i, record in enumerate(records) if not record or is_retryable(record)]
        self._decider = self._decider or self.model.open_decider(self.settings)
        requests = (self._requests.try_build_request(rows[index]) for index in pending)
        for index, response in zip(pending, self._decider.answer_each(requests), strict=True):
            records[index] = build_record(response)

        summary = RunSummary("", self.model.name, len(rows), len(rows) - len(pending))
        summary.to_ask_again = sum(map(is_retryable, records))
        results = (self._builder.build_result(*pair) for pair in zip(rows, records, strict=True))
        source = partial(_iter_batches, chunk.content)
        tables = self._writer.build_tables(
            summary.count_results(results, self._requests),
            source if isinstance(chunk.content, pa.Table) else None,
            first_row_number=chunk.first_row_number,
        )
        return pa.concat_tables(tables), summary, records


def _iter_batches(table: pa.Table) -> Iterator[pa.RecordBatch]:
    return (batch for batch in table.to_batches() if len(batch))
