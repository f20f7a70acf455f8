"""Runs a file: validates it, records answers in the resume file, then writes the output."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from compass.bulk.checkpoint import RunCheckpoint
from compass.bulk.corrections import ExistingCorrections
from compass.bulk.fingerprint import RunFingerprint, compute_file_digest
from compass.bulk.results import ResultBuilder, RowResult
from compass.bulk.sampling import UncertaintySampler
from compass.bulk.summary import RunSummary
from compass.bulk.writer import SUFFIXES, OutputWriter
from compass.contract.request import Request
from compass.data.formats.append_log import AppendOnlyLog
from compass.data.formats.atomic import write_atomically
from compass.data.formats.text import format_values
from compass.data.tables.options import DEFAULT_OPTIONS, InputOptions
from compass.data.tables.questions import load_questions
from compass.data.tables.requests import RequestSource
from compass.deciders.base import Decider
from compass.errors import CompassError, UsageError
from compass.progress import ProgressCallback, ignore_progress

logger = logging.getLogger(__name__)

_OVERWRITE = "`overwrite=True`"


def run_file(
    input_path: Path,
    questions: Path | Mapping[str, Any] | None,
    output: Path,
    open_decider: Callable[[], Decider],
    *,
    options: InputOptions = DEFAULT_OPTIONS,
    least_sure: int = 0,
    allow_untuned: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
    upload_output: Callable[[], None] | None = None,
) -> RunSummary:
    """`open_decider` is slow, so it is called after every check that needs no model.

    `upload_output` is called once the output is written, while the resume file still exists.
    """
    paths = [output, output.with_suffix(f".least-sure{output.suffix}")] if least_sure else [output]
    _check_paths(input_path, paths)
    progress("Reading", 0, None)
    requests = RequestSource(input_path, *load_questions(questions, options))
    builder = ResultBuilder(requests)
    fingerprint = RunFingerprint.from_requests(requests, compute_file_digest(input_path))
    writer = OutputWriter(output.suffix, requests, builder)
    if fingerprint.left_out:
        logger.warning("Not shown to the model: %s.", format_values(fingerprint.left_out))
    output.parent.mkdir(parents=True, exist_ok=True)
    with AppendOnlyLog(output.with_name(f"{output.name}.resume"), fingerprint.kind) as log:
        checkpoint = RunCheckpoint(log)
        _check_resumable(checkpoint, fingerprint, None, paths, overwrite)
        progress("Loading", 0, None)
        decider = open_decider()
        is_resumed = _check_resumable(checkpoint, fingerprint, decider, paths, overwrite)
        if decider.tuned:
            builder = ResultBuilder(requests, decider.tuned)
            if not allow_untuned:
                builder.check_wording()
            writer = OutputWriter(output.suffix, requests, builder)  # thresholds add columns
        if not is_resumed:
            checkpoint.start_run(fingerprint.with_model(decider))

        start_time = time.monotonic()
        summary = RunSummary(str(output), decider.name, fingerprint.n_rows, checkpoint.done_count)
        _answer_pending_rows(requests, decider, checkpoint, progress)
        _check_input_unchanged(input_path, fingerprint, checkpoint)
        existing = [ExistingCorrections(path, requests) for path in paths]
        writer.has_picked_rows |= existing[0].has_picked_rows
        sampler = UncertaintySampler(least_sure, requests, existing[1]) if least_sure else None

        def iter_results() -> Iterator[RowResult]:
            for row_number, row in enumerate(islice(requests.table.iter_rows(), summary.rows), 1):
                result = builder.build_result(row, checkpoint.read_record(row_number))
                result = existing[0].apply_corrections(result) or result
                summary.add_result(result, requests)
                if sampler:
                    sampler.add_result(result)
                progress("Writing", row_number, summary.rows)
                yield result

        with ExitStack() as stack:
            sources = [input_path, *requests.table.files]
            temp_paths = [stack.enter_context(write_atomically(p, sources)) for p in paths]
            writer.write_rows(temp_paths[0], iter_results())
            if sampler:
                writer.write_rows(temp_paths[1], sampler.list_results(), picked=True)
                summary.least_sure = str(paths[1])
            _check_input_unchanged(input_path, fingerprint, checkpoint)
            if not overwrite:
                _check_replaceable(paths, checkpoint.output_digests)
            for corrections in existing:
                corrections.back_up_if_incomplete()
            checkpoint.add_output_digests(map(compute_file_digest, temp_paths))
        if upload_output:
            upload_output()
        summary.to_ask_again = len(checkpoint.retryable_rows)
        log.delete_on_exit = not summary.to_ask_again
    summary.seconds = time.monotonic() - start_time
    return summary


def _answer_pending_rows(
    requests: RequestSource, decider: Decider, checkpoint: RunCheckpoint, progress: ProgressCallback
) -> None:
    in_flight: deque[int] = deque()

    def iter_requests() -> Iterator[Request | CompassError]:
        for row_number, row in enumerate(requests.table.iter_rows(), 1):
            if checkpoint.is_pending(row_number):
                in_flight.append(row_number)
                yield requests.try_build_request(row)

    progress("Answering", checkpoint.done_count, requests.table.row_count)
    results = decider.answer_each(iter_requests())
    for done_count, result in enumerate(results, checkpoint.done_count + 1):
        checkpoint.add_result(in_flight.popleft(), result)
        progress("Answering", done_count, requests.table.row_count)


def _check_paths(input_path: Path, output_paths: list[Path]) -> None:
    for path in output_paths:
        if path.suffix.lower() not in SUFFIXES:
            raise UsageError(f"`output=` should end in {', '.join(SUFFIXES)} (got {path}).")
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file. Pass a file as `output=`.")
        if path.exists() and input_path.exists() and path.samefile(input_path):
            raise UsageError(f"{path} is the input. Pass another file as `output=`.")
        if path.resolve().is_relative_to(input_path.resolve()) and input_path.is_dir():
            raise UsageError(f"{path} would be a part of the input. Pass `output=` outside it.")


def _check_resumable(
    checkpoint: RunCheckpoint,
    fingerprint: RunFingerprint,
    decider: Decider | None,
    paths: list[Path],
    overwrite: bool,
) -> bool:
    """Return whether `checkpoint` resumes. Raise if another run's work would be overwritten."""
    stored = checkpoint.fingerprint if checkpoint.row_count else None
    mismatch = stored.describe_mismatch(fingerprint, decider) if stored else None
    is_resumable = stored is not None and mismatch is None
    if not overwrite:
        if mismatch and not checkpoint.output_digests:
            raise UsageError(
                f"{checkpoint.path} has {checkpoint.row_count} rows of a run with {mismatch}. "
                f"Resume it with its original arguments, or pass {_OVERWRITE} to start again."
            )
        _check_replaceable(paths, checkpoint.output_digests if is_resumable else set())
    return is_resumable


def _check_replaceable(paths: list[Path], written_digests: set[str]) -> None:
    for path in paths:
        if path.exists() and not (written_digests and compute_file_digest(path) in written_digests):
            raise UsageError(f"{path} already exists. Name another output, or pass {_OVERWRITE}.")


def _check_input_unchanged(path: Path, expected: RunFingerprint, checkpoint: RunCheckpoint) -> None:
    if compute_file_digest(path) != expected.input or checkpoint.row_count != expected.n_rows:
        raise UsageError(f"{path} changed during the run. Pass {_OVERWRITE} to start again.")
