"""Tables whose rows contain requests: logged calls, bare requests and labelled cases."""

from typing import Any, NamedTuple

from compass.contract.request import Request, validate_request
from compass.contract.wire import WireFormat, parse_logged_request
from compass.data.formats.jsonl import parse_json_cell
from compass.data.formats.text import format_values, is_blank
from compass.data.tables.base import BaseTable, Row
from compass.data.tables.fields import Field, find_field
from compass.data.tables.options import InputOptions
from compass.errors import UsageError

_OPENAI_FIELDS = ("model", "input", "questions")
_EXPECTED_REQUEST = "Expected a request, with `questions` and either `state` or `input`."


class LoggedCall(NamedTuple):
    request: Request
    probabilities: dict[str, list[float]]
    """By question id. Empty for a failed call."""
    response_error: UsageError | None = None
    """Set if the response has answers that do not match the request."""


class RequestLog:
    """Each row is a request body, or contains one in `request_field`."""

    def __init__(self, table: BaseTable, options: InputOptions) -> None:
        self._table, self._is_explicit = table, bool(options.request_column)
        self.request_field, self.response_field = Field("request"), Field("response")
        if options.request_column:
            self.request_field = find_field(table, options.request_column, "the requests")
        has_case_columns = {"state", "questions", "labels"}.issubset(table.columns)
        self.contains_cases = has_case_columns and not self._is_explicit
        self._is_wrapped = self.request_field.column in table.columns and not self.contains_cases

    @classmethod
    def from_table(cls, table: BaseTable, options: InputOptions) -> RequestLog | None:
        """Return None if no row of `table` contains a request."""
        log = cls(table, options)
        rows = table.iter_rows() if log._is_wrapped or "questions" in table.columns else ()
        if not (log.contains_cases or any(_is_request(log._get_body(row)) for row in rows)):
            if log._is_explicit:
                raise UsageError(f"{table.path}, {log.request_field.name!r}: {_EXPECTED_REQUEST}")
            return None
        if options.response_column and not log.contains_cases:
            log.response_field = find_field(table, options.response_column, "the responses")
        return log

    def get_response(self, row: Row) -> dict[str, Any]:
        response = parse_json_cell(self.response_field.get_value(row))
        return response if isinstance(response, dict) else {}

    def parse_request(self, row: Row) -> Request:
        if not self.contains_cases:
            return self._parse_wire_format(row).request
        body = self._get_body(row)
        if missing := sorted({"state", "questions"} - body.keys()):
            raise UsageError(f"A case needs {format_values(missing)} (got {format_values(body)}).")
        return validate_request({"state": body["state"], "questions": body["questions"]})

    def parse_call(self, row: Row) -> LoggedCall:
        """Raise `UsageError` if `row` has no valid request."""
        wire, response = self._parse_wire_format(row), self.get_response(row)
        if "answers" not in response:
            return LoggedCall(wire.request, {})
        try:
            return LoggedCall(wire.request, wire.parse_distributions(response))
        except UsageError as error:
            return LoggedCall(wire.request, {}, error)

    def _parse_wire_format(self, row: Row) -> WireFormat:
        if not _is_request(body := self._get_body(row)):
            raise UsageError(_EXPECTED_REQUEST)
        return parse_logged_request(body)

    def _get_body(self, row: Row) -> Any:
        body = row.cells
        wrapped = parse_json_cell(self.request_field.get_value(row)) if self._is_wrapped else None
        if self._is_explicit or _is_request(wrapped):
            return wrapped
        if not self._table.is_json_lines:  # other formats store a structure as JSON text
            body = {key: parse_json_cell(cell) for key, cell in body.items() if not is_blank(cell)}
        if "input" in body and "state" not in body:
            # OpenAI's format requires `model`, and rejects the extra fields of a log line.
            return {"model": ""} | {field: body[field] for field in _OPENAI_FIELDS if field in body}
        return body


def _is_request(body: Any) -> bool:
    has_state = isinstance(body, dict) and ("state" in body or "input" in body)
    return has_state and isinstance(body.get("questions"), dict | list)
