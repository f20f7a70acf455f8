"""Reads labelled cases from tables, from logs, and from JSON Lines that carry their questions."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compass.contract.request import Question, Request
from compass.contract.tuned import compute_wording_key
from compass.data.formats.text import (
    format_cell,
    format_count,
    format_value,
    format_values,
    strip_compression_suffix,
)
from compass.data.labels.case import Case
from compass.data.labels.corrections import apply_corrections, log_conflicts
from compass.data.labels.leaks import find_leak
from compass.data.labels.row_labels import LabelErrors, RowLabel, RowLabelReader
from compass.data.tables.base import Row
from compass.data.tables.logs import RequestLog
from compass.data.tables.options import DEFAULT_OPTIONS, InputOptions
from compass.data.tables.questions import load_questions
from compass.data.tables.requests import RequestSource
from compass.data.tables.states import EmptyStateError
from compass.data.tables.table import InMemoryTable
from compass.errors import UsageError

logger = logging.getLogger(__name__)


def read_cases(
    sources: Sequence[Path | InMemoryTable],
    questions: Path | Mapping[str, Any] | None = None,
    options: InputOptions = DEFAULT_OPTIONS,
    *,
    keep_unlabelled: bool = False,
) -> list[Case]:
    """Return every labelled row of `sources`, in order. A table's task is its file name.

    With `keep_unlabelled` the other rows are included, and each case has all its questions.
    """
    parsed_questions, options = load_questions(questions, options)
    errors, readers = LabelErrors(), []
    for source in sources:
        requests = RequestSource(source, parsed_questions, options)
        contains_cases = requests.log and requests.log.contains_cases
        if parsed_questions and contains_cases and requests.table.is_json_lines:
            logger.warning("%s has its own questions, and those are used.", requests.table.path)
            requests = RequestSource(source, None, options)
        readers.append(_CaseReader(requests, errors, keep_unlabelled))
    cases_by_reader = {reader: list(reader.iter_cases()) for reader in readers}
    errors.raise_if_any()
    for reader, cases in cases_by_reader.items():
        reader.validate_cases(cases)
    all_cases = [case for cases in cases_by_reader.values() for case in cases]
    log_conflicts(all_cases)
    return apply_corrections(all_cases)


class _CaseReader:
    """Reads the cases of one file."""

    def __init__(self, requests: RequestSource, errors: LabelErrors, keep_unlabelled: bool) -> None:
        self._requests, self._keep_unlabelled = requests, keep_unlabelled
        self._path, self._labels = Path(requests.table.path), RowLabelReader(requests, errors)
        self._skip_counts: Counter[str] = Counter()
        self._first_skips: dict[str, str] = {}
        self._interned_questions: dict[tuple[tuple[str, str], ...], dict[str, Question]] = {}
        if requests.options.tag_column and not requests.tag_field:
            logger.warning("%s has no tag column %r.", self._path, requests.options.tag_column)
        for question_id in requests.questions or ():
            self._check_label_column(question_id)

    def iter_cases(self) -> Iterator[Case]:
        for row in self._requests.table.iter_rows():
            try:
                if case := self._read_case(row):
                    yield case
            except EmptyStateError:
                self._record_skip(row, "with an empty state")
            except UsageError as error:
                raise UsageError(f"{self._requests.format_location(row)}: {error}") from None

    def validate_cases(self, cases: Sequence[Case]) -> None:
        """Log skipped rows and assumptions, and reject input that would give false metrics."""
        for reason, row_count in self._skip_counts.items():
            rows = format_count(row_count, "row")
            logger.warning("Skipped %s %s, first at %s.", rows, reason, self._first_skips[reason])
        if self._labels.tags:
            self._labels.tags.validate_tags(self._path)
        if not cases:
            raise UsageError(f"{self._path} has no labelled cases.")
        for parser, indices in self._labels.level_indices.items():
            if 0 not in indices and len(levels := parser.question.options) > 1:
                logger.warning(
                    "%s: No label for %r is 0. Levels count from 0, so 1 is read as %s.",
                    *(self._path, parser.question_id, format_value(levels[1].description)),
                )
        if self._labels.output.has_only_errors:
            logger.warning(
                "%s corrects wrong answers and confirms none, so those rows are a biased sample. "
                "Write ok as the correction of each answer that is correct.",
                self._path,
            )
        if (states := self._requests.states) and not states.fields:
            columns = format_values(states.columns)
            logger.warning("%s: The model reads the columns %s.", self._path, columns)
            self._check_label_leakage(cases)

    def _read_case(self, row: Row) -> Case | None:
        requests = self._requests
        if self._is_repeated_header(row):
            self._record_skip(row, "repeating the header")
            return None
        if requests.log and not requests.log.contains_cases:
            return self._read_logged_case(row, requests.log)
        # A table's state is built last, because most rows may have no label.
        request = None if requests.questions else requests.build_request(row)
        questions = request.questions if request else requests.questions or {}
        labels = self._labels.read_labels(row, questions, {})
        if not labels and not self._keep_unlabelled:
            return None
        return self._build_case(row, request or requests.build_request(row), labels)

    def _read_logged_case(self, row: Row, log: RequestLog) -> Case | None:
        try:
            request, logged, response_error = log.parse_call(row)
        except UsageError as error:
            self._record_skip(row, "with no valid request", error)
            return None
        if questions := self._requests.questions:
            # A logged answer applies to a question with the same wording, whatever its id.
            by_wording = {compute_wording_key(request.questions[q]): logged[q] for q in logged}
            keys = {q: compute_wording_key(question) for q, question in questions.items()}
            logged = {q: by_wording[key] for q, key in keys.items() if key in by_wording}
            request = self._requests.build_request(row)
        labels = self._labels.read_labels(row, request.questions, logged)
        if not labels and not self._keep_unlabelled:
            reason = "with an invalid response" if response_error else "with no logged answer"
            self._record_skip(row, reason, response_error)
            return None
        return self._build_case(row, request, labels)

    def _build_case(self, row: Row, request: Request, labels: Mapping[str, RowLabel]) -> Case:
        question_ids = request.questions if self._keep_unlabelled else labels
        questions = {question_id: request.questions[question_id] for question_id in question_ids}
        # A log repeats a few rubrics many times, so cases with equal questions share one copy.
        key = tuple((q, question.fingerprint) for q, question in questions.items())
        questions = self._interned_questions.setdefault(key, questions)
        log_fields = row.cells if self._requests.log else {}
        response = self._requests.log.get_response(row) if self._requests.log else {}
        soft = {q: label.value for q, label in labels.items() if isinstance(label.value, list)}
        return Case(
            self._requests.get_row_id(row) or f"{self._path.name}:{row.line_number}",
            format_cell(log_fields.get("task")) or strip_compression_suffix(self._path).stem,
            Request.model_construct(state=request.state, questions=questions),
            {q: v if isinstance(v, int) else v.index(max(v)) for q, (v, _) in labels.items()},
            soft,
            picked=self._labels.output.is_picked(row),
            corrected=frozenset(q for q in labels if labels[q].source == "correction") - set(soft),
            unconfirmed=frozenset(q for q in soft if labels[q].source == "answer"),
            logged_model=format_cell(response.get("model")),
        )

    def _is_repeated_header(self, row: Row) -> bool:
        """Concatenated exports repeat their header."""
        table, added_columns = self._requests.table, self._requests.previous.columns
        columns = (column for column in table.columns if column not in added_columns)
        return len(table.columns) > 1 and all(
            row.cells.get(column) == table.original_names.get(column, column) for column in columns
        )

    def _record_skip(self, row: Row, reason: str, error: UsageError | None = None) -> None:
        self._skip_counts[reason] += 1
        if reason not in self._first_skips:
            cause = f": {str(error).removesuffix('.')}" if error else ""
            self._first_skips[reason] = self._requests.format_location(row) + cause

    def _check_label_column(self, question_id: str) -> None:
        requests, table = self._requests, self._requests.table
        fields = requests.get_label_fields(question_id)
        if len(fields) > 1 and fields[0].column in table.original_names:
            raise UsageError(
                f"{self._path}: Each of {format_values(field.name for field in fields)} could be "
                f"the labels of {question_id!r}. Name one with `label_columns=`."
            )
        if (
            requests.tag_field
            and self._labels.tags
            and question_id in self._labels.tags.question_ids
        ):
            fields = [requests.tag_field]
        if requests.states and (overlap := set(fields).intersection(requests.states.fields)):
            column = overlap.pop().name
            raise UsageError(f"{self._path}: The column {column!r} cannot be both state and label.")
        column = requests.options.label_columns.get(question_id, question_id)
        message = f"{self._path} has no column {column!r} for the labels of {question_id!r}."
        has_answers = requests.log or requests.previous.has_question(question_id)
        if not (fields or has_answers or self._keep_unlabelled):
            columns = format_values(table.columns)
            raise UsageError(f"{message} It has {columns}. Name one with `label_columns=`.")
        if question_id in requests.options.label_columns.keys() - requests.explicit_label_fields:
            logger.warning("%s", message)

    def _check_label_leakage(self, cases: Sequence[Case]) -> None:
        for question_id, question in (self._requests.questions or {}).items():
            if field := find_leak(cases, self._labels.get_parser(question_id, question)):
                raise UsageError(
                    f"{self._path}: The column {field!r} leaks the labels of {question_id!r} into "
                    "the state. Select the state's columns with `state_columns=`."
                )
