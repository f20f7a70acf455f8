"""Runs a file set to a Parquet dataset: scans it, writes the missing parts, and marks it whole."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from compass.bulk.dataset.answerer import ChunkAnswerer
from compass.bulk.dataset.executor import Executor, LocalExecutor
from compass.bulk.dataset.job import PartReader, PartWriter, choose_part_rows
from compass.bulk.dataset.output import SUCCESS_FILE, DatasetOutput, Manifest, PartFile
from compass.bulk.fingerprint import RunFingerprint
from compass.bulk.summary import RunSummary
from compass.data.formats.text import format_values
from compass.data.storage.file_set import FileSet
from compass.data.storage.location import Location
from compass.data.storage.table import FileSetTable
from compass.data.tables.options import DEFAULT_OPTIONS, InputOptions
from compass.data.tables.questions import load_questions
from compass.data.tables.requests import RequestSource
from compass.deciders.pinned import PinnedModel
from compass.errors import UsageError
from compass.progress import ProgressCallback, ignore_progress

logger = logging.getLogger(__name__)

_FOOTER_THREADS = 16


def run_dataset(
    source: str | Path,
    questions: Path | Mapping[str, Any] | None,
    output: str | Path,
    pin_model: Callable[[Executor], PinnedModel],
    *,
    open_executor: Callable[[], AbstractContextManager[Executor]] | None = None,
    options: InputOptions = DEFAULT_OPTIONS,
    part_rows: int | None = None,
    allow_untuned: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> RunSummary:
    """The default executor is this process. A resumed run keeps its original `part_rows`."""
    progress("Reading", 0, None)
    parsed_questions, options = load_questions(questions, options)
    file_set, dataset = FileSet.from_string(source), DatasetOutput(Location.from_string(output))
    if file_set.would_select(dataset.directory / PartFile(dataset.directory, "0" * 8, 0).name):
        raise UsageError(f"{output} would be a part of the input. Pass `output=` outside it.")
    manifest = dataset.read_manifest()
    with open_executor() if open_executor else nullcontext(LocalExecutor()) as executor:
        model = pin_model(executor)
        expected_names = [*options.named_columns, *(parsed_questions or ())]
        table = FileSetTable(file_set, expected_names, options, executor.map_items)
        requests = RequestSource(table, parsed_questions, options)
        answerer = ChunkAnswerer(requests, model, allow_untuned)
        fingerprint = RunFingerprint.from_requests(requests, file_set.compute_digest())
        if fingerprint.left_out:
            logger.warning("Not shown to the model: %s.", format_values(fingerprint.left_out))
        if not (manifest and _check_resumable(dataset, manifest, fingerprint, model, overwrite)):
            manifest = Manifest(
                part_rows=part_rows or choose_part_rows(table.row_count),
                run_id=secrets.token_hex(4),
                run=fingerprint.with_model(model),
            )
            dataset.start_run(manifest, file_set.files)

        start_time, reader = time.monotonic(), PartReader(table, manifest.part_rows)
        parts = [PartFile(dataset.directory, manifest.run_id, i) for i in range(reader.part_count)]
        dataset.delete_stale_files(parts)
        summaries = _read_finished_parts(dataset, parts)
        reader.pending_indices -= summaries.keys()
        done_count = sum(summary.rows for summary in summaries.values())
        progress("Answering", done_count, table.row_count)
        if reader.pending_indices:
            dataset.mark_incomplete()
            writer = PartWriter(answerer, dataset.directory, manifest.run_id)
            for index, part_summary in executor.write_parts(reader, writer):
                done_count += 0 if index in summaries else part_summary.rows
                summaries[index] = part_summary
                progress("Answering", done_count, table.row_count)
        dataset.mark_complete(manifest, parts)
        summary = RunSummary(str(output), model.name, table.row_count, resumed=0)
        for index in range(len(parts)):
            summary.add_part(summaries[index])
        summary.seconds = time.monotonic() - start_time
    return summary


def _check_resumable(
    dataset: DatasetOutput,
    manifest: Manifest,
    fingerprint: RunFingerprint,
    model: PinnedModel,
    overwrite: bool,
) -> bool:
    """Return whether the stored run resumes. Raise if another run's parts would be deleted."""
    mismatch, names = manifest.run.describe_mismatch(fingerprint, model), dataset.list_names()
    if mismatch and not overwrite and any(manifest.run_id in name for name in names):
        raise UsageError(
            f"{dataset.directory} has the parts of a run with {mismatch}. Resume it with its "
            "original arguments, name another output, or pass `overwrite=True` to start again."
        )
    return not mismatch and not (overwrite and SUCCESS_FILE in names)


def _read_finished_parts(dataset: DatasetOutput, parts: list[PartFile]) -> dict[int, RunSummary]:
    """Return by index the summaries of the parts that exist and have no row to retry."""
    names = dataset.list_names()
    existing = {index: part for index, part in enumerate(parts) if part.name in names}
    with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
        summaries = zip(existing, pool.map(PartFile.read_summary, existing.values()), strict=True)
        return {index: summary for index, summary in summaries if not summary.to_ask_again}
