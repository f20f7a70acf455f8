"""Builds the request for each row of an input. `run`, `eval`, `tune` and `train` all use it."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from compass.contract.request import Question, Request, validate_request
from compass.data.formats.records import ROOT_PATH, find_records_path
from compass.data.formats.text import format_cell, format_value, format_values
from compass.data.tables.base import BaseTable, FieldNotFoundError, Row
from compass.data.tables.fields import Field, find_field
from compass.data.tables.logs import RequestLog
from compass.data.tables.options import DEFAULT_OPTIONS, InputOptions
from compass.data.tables.previous_output import PreviousOutput
from compass.data.tables.states import StateBuilder
from compass.data.tables.table import InMemoryTable, Table
from compass.errors import CompassError, UsageError

logger = logging.getLogger(__name__)


class RequestSource:
    """Pairs each row's state with `questions`. If that is None, a log supplies its own."""

    def __init__(
        self,
        source: Path | InMemoryTable | BaseTable,
        questions: Mapping[str, Question] | None,
        options: InputOptions = DEFAULT_OPTIONS,
    ) -> None:
        self.questions, question_ids = questions, list(questions or ())
        if not isinstance(source, BaseTable):
            source = Table(source, options.named_columns + question_ids, options)
        self.table = table = source
        # One command may read both a log and a table, so each ignores the other's columns.
        present = _drop_missing_columns(options, table)
        self.log = RequestLog.from_table(table, present if present.state_columns else options)
        self.previous = PreviousOutput(table, question_ids)
        if self.log is None and not self.previous.columns:
            _reject_ambiguous_envelope(table, present)
        if self.log is None and questions is None:
            raise UsageError(
                f"{table.path} is a table, with the columns {format_values(table.columns)}. "
                "Pass its questions with `questions=`, or if it is a log, `request_column=`."
            )
        if questions and (unknown := options.label_columns.keys() - questions.keys()):
            raise UsageError(
                f"`label_columns=` has the unknown question ids {format_values(sorted(unknown))}. "
                f"The questions are {format_values(questions)}."
            )
        if self.log:
            state_columns, options = options.state_columns, present
            if state_columns and not (questions and options.state_columns):
                logger.warning("%s has its own states, and those are used.", table.path)
        self.options = options
        self.explicit_label_fields: dict[str, Field] = {}
        for question_id, column in options.label_columns.items():
            with suppress(FieldNotFoundError):  # unlabelled input does not need the column
                field = find_field(table, column, f"the labels of {question_id!r}")
                self.explicit_label_fields[question_id] = field
        self._reject_model_label_columns()
        self.tag_field: Field | None = None
        if options.tag_column:
            with suppress(FieldNotFoundError):
                self.tag_field = find_field(table, options.tag_column, "the tags")
        self._id_fields = [Field(column) for column in table.find_columns("id")]
        if options.id_column:
            self._id_fields = [find_field(table, options.id_column, "the row ids")]
        self.states: StateBuilder | None = None
        """None if the states are those of logged requests."""
        if questions and (self.log is None or options.state_columns):
            self.states = StateBuilder(table, options, self._list_non_state_fields(question_ids))
        elif questions and self.log and self.log.contains_cases:
            self.states = StateBuilder(table, replace(options, state_columns=["state"]), [])

    def build_request(self, row: Row) -> Request:
        """Raise `UsageError` if `row` has an empty state or an invalid request."""
        if self.states:
            state = self.states.build_state(row)
            return validate_request({"state": state, "questions": self.questions})
        assert self.log is not None
        request = self.log.parse_request(row)
        if self.questions is None:
            return request
        return request.model_copy(update={"questions": dict(self.questions)})

    def try_build_request(self, row: Row) -> Request | CompassError:
        try:
            return self.build_request(row)
        except CompassError as error:
            return error

    def get_questions(self, row: Row) -> Mapping[str, Question]:
        """Return the questions for `row`, or none for a log line without a valid request."""
        with suppress(CompassError):
            return self.questions or self.build_request(row).questions
        return {}

    def get_label_fields(self, question_id: str) -> list[Field]:
        """There are several if JSON Lines rows spell one key in several ways."""
        if question_id in self.explicit_label_fields:
            return [self.explicit_label_fields[question_id]]
        if self.log and not self.states:  # a field of a log line may have that name by chance
            return []
        other_ids = (self.questions or {}).keys() - {question_id}
        return [Field(c) for c in self.table.find_columns(question_id) if c not in other_ids]

    def get_row_id(self, row: Row) -> str:
        """Return the value of the id column in `row`, or an empty string."""
        values = (format_cell(field.get_value(row)).strip() for field in self._id_fields)
        return next(filter(None, values), "")

    def format_location(self, row: Row) -> str:
        row_id = self.get_row_id(row)
        return self.table.format_location(row) + (f" (id {format_value(row_id)})" if row_id else "")

    def _reject_model_label_columns(self) -> None:
        for question_id, field in self.explicit_label_fields.items():
            is_logged = self.log is not None and self.log.response_field.contains_field(field)
            if is_logged or self.previous.is_model_column(field.column):
                raise UsageError(
                    f"{self.table.path}: {field.name!r} contains model answers, not human labels. "
                    f"Remove {question_id!r} from `label_columns=` to use them as soft labels."
                )

    def _list_non_state_fields(self, question_ids: list[str]) -> list[Field]:
        fields = [field for q in question_ids for field in self.get_label_fields(q)]
        fields += [self.tag_field] if self.tag_field else []
        fields += [Field(c) for c in self.table.columns if c in self.previous.columns]
        return fields + (self._id_fields if self.options.id_column else [])


def _reject_ambiguous_envelope(table: BaseTable, options: InputOptions) -> None:
    """A file's only object may be a row, or may wrap the rows."""
    if not table.is_json_lines or table.row_count > len(table.files) or options.records:
        return
    if not options.state_columns and (path := find_records_path(next(table.iter_rows()).cells)):
        raise UsageError(
            f"{table.path} is one object, with an array of objects at {path!r}. Pass "
            f"`records={path!r}` if those are the rows, or `records={ROOT_PATH!r}` for one row."
        )


def _drop_missing_columns(options: InputOptions, table: BaseTable) -> InputOptions:
    def has_column(name: str) -> bool:
        prefixes = accumulate(name.split("."), "{}.{}".format)
        return any(map(table.find_columns, prefixes))

    return replace(
        options,
        state_columns=list(filter(has_column, options.state_columns)),
        label_columns={q: name for q, name in options.label_columns.items() if has_column(name)},
        id_column=options.id_column if has_column(options.id_column or "") else None,
        html_columns=list(filter(has_column, options.html_columns)),
        tag_column=options.tag_column if has_column(options.tag_column or "") else None,
        request_column=options.request_column if has_column(options.request_column or "") else None,
    )
