"""Selects each question's label in a row from its possible sources."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from cachetools import LRUCache

from compass.contract.request import Question
from compass.data.formats.jsonl import parse_json_cell
from compass.data.formats.text import (
    format_cell,
    format_count,
    format_value,
    format_values,
    normalize_name,
)
from compass.data.labels.output_labels import OutputLabels
from compass.data.labels.parser import InvalidLabelError, Label, LabelParser
from compass.data.labels.tags import TagReader
from compass.data.tables.base import Row
from compass.data.tables.requests import RequestSource
from compass.errors import UsageError

_MAX_REPORTED_LABELS = 50  # per question: a wrong column has an invalid label in every row
_MAX_CACHED_PARSERS = 4096


class RowLabel(NamedTuple):
    value: Label
    source: Literal["correction", "input", "log", "answer"]
    """In order of precedence. `answer` is an unconfirmed answer of `compass run`."""


class LabelErrors:
    """Collects invalid labels, so that one error reports them all."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._first_locations: dict[tuple[str, str], str] = {}

    def add_error(self, question_id: str, error: InvalidLabelError, location: str) -> None:
        self._counts[question_id, error.hint][error.formatted_value] += 1
        self._first_locations.setdefault((question_id, error.formatted_value), location)

    def raise_if_any(self) -> None:
        messages, locations = [], self._first_locations
        for (question_id, hint), counts in self._counts.items():
            items = [
                f"{value} in {format_count(count, 'row')}, first at {locations[question_id, value]}"
                for value, count in counts.most_common(_MAX_REPORTED_LABELS)
            ]
            if len(counts) > len(items):
                items.append(f"and {len(counts) - len(items)} more")
            messages.append(f"Invalid labels for {question_id!r}: {'; '.join(items)}. {hint}")
        if messages:
            messages.append("To treat a value as a missing label, pass it with `unlabelled=`.")
            raise UsageError(" ".join(messages))


class RowLabelReader:
    def __init__(self, requests: RequestSource, errors: LabelErrors) -> None:
        self._requests, self._errors, self.output = requests, errors, OutputLabels(requests)
        self._missing_values = set(map(normalize_name, requests.options.unlabelled))
        self._parsers: LRUCache[tuple[str, str], LabelParser] = LRUCache(_MAX_CACHED_PARSERS)
        self.level_indices: dict[LabelParser, set[Label]] = defaultdict(set)
        """For each score, the levels that were labelled by index."""
        tagged_ids = [
            question_id
            for question_id, question in (requests.questions or {}).items()
            if question.type == "noul" and not requests.get_label_fields(question_id)
        ]
        field = requests.tag_field
        self.tags = (
            TagReader(field, tagged_ids, self._missing_values) if field and tagged_ids else None
        )

    def read_labels(
        self, row: Row, questions: Mapping[str, Question], logged: Mapping[str, list[float]]
    ) -> dict[str, RowLabel]:
        """Return the labels by question id. An invalid one is omitted and added to `errors`."""
        labels, case_labels = {}, self._get_case_labels(row, questions)
        if self.tags:
            case_labels = case_labels | self.tags.read_labels(row)
        for question_id, question in questions.items():
            parser = self.get_parser(question_id, question)
            try:
                label = self._read_label(row, parser, case_labels.get(question_id), logged)
            except InvalidLabelError as error:
                self._errors.add_error(question_id, error, self._requests.format_location(row))
                continue
            if label:
                labels[question_id] = label
        return labels

    def find_human_labelled(self, row: Row, questions: Mapping[str, Question]) -> set[str]:
        """Return the ids of the questions that have a valid human label."""
        try:
            labels = self.read_labels(row, questions, {})
        except UsageError:
            return set()
        return {question_id for question_id, label in labels.items() if type(label.value) is int}

    def get_parser(self, question_id: str, question: Question) -> LabelParser:
        if (key := (question_id, question.fingerprint)) not in self._parsers:
            self._parsers[key] = LabelParser(question_id, question)
        return self._parsers[key]

    def _read_label(
        self, row: Row, parser: LabelParser, case_label: Any, logged: Mapping[str, list[float]]
    ) -> RowLabel | None:
        correction = self.output.get_correction(row, parser.question_id, parser)
        if (label := self._parse_cell(parser, correction)) is not None:
            return RowLabel(label, "correction")
        if (
            (label := parser.parse_key(case_label)) is not None
            or (label := self._parse_cell(parser, case_label)) is not None
            or (label := self._read_label_columns(row, parser)) is not None
        ):
            return RowLabel(label, "input")
        if label := logged.get(parser.question_id):
            return RowLabel(label, "log")
        label = self.output.get_soft_label(row, parser)
        return RowLabel(label, "answer") if label else None

    def _get_case_labels(self, row: Row, questions: Mapping[str, Question]) -> dict[str, Any]:
        log = self._requests.log
        if not (log and log.contains_cases) or self._requests.questions:
            return {}
        if not isinstance(labels := parse_json_cell(row.cells.get("labels")), dict):
            raise UsageError(f"`labels` should map ids to labels (got {format_value(labels)}).")
        if unknown_ids := [question_id for question_id in labels if question_id not in questions]:
            raise UsageError(f"`labels` has unknown question ids: {format_values(unknown_ids)}.")
        return labels

    def _read_label_columns(self, row: Row, parser: LabelParser) -> Label | None:
        fields = self._requests.get_label_fields(parser.question_id)
        labels = [self._parse_cell(parser, field.get_value(row)) for field in fields]
        labels = [label for label in labels if label is not None]
        if any(label != labels[0] for label in labels):
            names = format_values(field.name for field in fields)
            raise UsageError(f"The columns {names} have conflicting labels.")
        return labels[0] if labels else None

    def _parse_cell(self, parser: LabelParser, value: Any) -> Label | None:
        items = parse_json_cell(value)
        if isinstance(items, list) and not parser.find_matches(value):
            if not items or normalize_name(format_cell(value)) in self._missing_values:
                return None
            if len(items) > 1:
                hint = "A question takes one label. For a noul per tag, pass `tag_column=`."
                raise InvalidLabelError(value, hint)
            [value] = items
        label = parser.parse_label(value, self._missing_values)
        if label is not None and parser.is_level_index(value):
            self.level_indices[parser].add(label)
        return label
