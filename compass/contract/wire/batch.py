"""`POST /v1/systemone/batch`: several states that share their questions."""

import codecs
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from compass.contract.body import count_delimiters, decode_request, get_max_delimiters
from compass.contract.json_split import split_items
from compass.contract.limits import Limits
from compass.contract.problems import convert_validation_error
from compass.contract.request import Request, StrictModel, Text, is_jev_model
from compass.contract.response import Response
from compass.contract.wire.systemone import Jev, SystemOne
from compass.errors import BodyTooLarge, CompassError, InvalidRequest

BATCH_PATH = "/v1/systemone/batch"
_STATES_KEY = re.compile(rb'[ \t\r\n]*"states"[ \t\r\n]*:')
_MAX_FIELDS = 1000  # a body with more top-level fields is parsed whole
_BYTES_PER_OPTION = 128  # a probability in memory and in the response, excluding the option's text
_BYTES_PER_QUESTION = 512


class _State(StrictModel):
    state: Text


class StateResult(NamedTuple):
    """The response or the error of one state, with the headers of a request for it alone."""

    body: Response | CompassError
    headers: Mapping[str, str]


class Batch(NamedTuple):
    wire: SystemOne
    """The request with an empty state. It serializes every state's response."""
    requests: list[Request | CompassError]
    """One for each state. All share one `questions` object."""
    size_bytes: int
    """The states, plus an estimate of the questions and their answers once for each state."""

    @classmethod
    def parse_request(cls, body: bytes, limits: Limits) -> Self:
        """Raise an error that concerns every state, and keep each other one in `requests`."""
        envelope, states = _extract_states(body.removeprefix(codecs.BOM_UTF8), limits)
        data = decode_request(envelope, limits)
        if not isinstance(data, dict) or "state" in data:
            raise _build_states_error("is required, in an object with questions and no `state`")
        parsed_states = data.pop("states", None)
        if states is None:  # as when the key is written with escape sequences
            if not (isinstance(parsed_states, list) and parsed_states):
                raise _build_states_error("should be an array of at least one state")
            states = [json.dumps(s).encode() for s in parsed_states[: limits.max_batch_states + 1]]
        if len(states) > limits.max_batch_states:
            raise BodyTooLarge(
                f"The batch has over max_batch_states={limits.max_batch_states} states."
            )
        wire = (Jev if is_jev_model(data.get("model")) else SystemOne)(data | {"state": ""})
        questions = wire.request.questions.values()
        question_bytes = len(envelope) + sum(
            _BYTES_PER_QUESTION + _BYTES_PER_OPTION * len(q.options) for q in questions
        )
        size_bytes = sum(map(len, states)) + len(states) * question_bytes
        if len(states) > 1 and size_bytes > limits.max_body_bytes:
            raise BodyTooLarge(
                f"With its questions and answers counted for each of {len(states)} states, the "
                f"batch has {size_bytes} bytes; the limit is {limits.max_body_bytes}."
            )
        return cls(wire, _parse_states(wire.request, states, limits), size_bytes)

    def serialize_response(self, results: Sequence[StateResult]) -> bytes:
        bodies, metadata, input_tokens = [], [], 0
        for body, headers in results:
            if isinstance(body, CompassError):
                status, error_body = self.wire.format_error(body)
                bodies.append(_dump_json(error_body))
            else:
                status, input_tokens = 200, input_tokens + body.usage.input_tokens
                bodies.append(self.wire.serialize_response(body))
            metadata.append({"status": status, "headers": headers})
        return b'{"results":[%b],"total_usage":%b,"x_metadata":%b}' % (
            b",".join(bodies),
            _dump_json({"input_tokens": input_tokens, "output_tokens": 0}),
            _dump_json(metadata),
        )


def _extract_states(body: bytes, limits: Limits) -> tuple[bytes, list[bytes] | None]:
    """Return `body` without its states, and the JSON of each, so that each is parsed alone."""
    members = split_items(body, b"{}", _MAX_FIELDS) or []
    for index, member in enumerate(members if len(members) <= _MAX_FIELDS else []):
        if match := _STATES_KEY.match(member):
            if states := split_items(member[match.end() :], b"[]", limits.max_batch_states):
                members[index] = b'"states":[]'
                return b"{%b}" % b",".join(members), states
            break
    return body, None


def _parse_states(
    template: Request, states: list[bytes], limits: Limits
) -> list[Request | CompassError]:
    """Together the states may have as many values as one request, which bounds their memory."""
    requests: list[Request | CompassError] = []
    total_count, max_count = 0, get_max_delimiters(limits)
    for state in states:
        # A state that alone exceeds `max_count` fails before it is parsed.
        if not state.lstrip().startswith(b'"') and (count := count_delimiters(state)) <= max_count:
            total_count += count
        if total_count > max_count:
            raise BodyTooLarge(
                f"The states have at least {total_count} brackets and commas; "
                f"the limit is {max_count}."
            )
        try:
            parsed = _State.model_validate(decode_request(b'{"state":%b}' % state, limits))
            requests.append(template.model_copy(update={"state": parsed.state}))
        except ValidationError as error:
            requests.append(convert_validation_error(error, list))
        except CompassError as error:
            requests.append(type(error)(str(error)))  # its traceback would retain the state
    return requests


def _build_states_error(message: str) -> InvalidRequest:
    problem = {"loc": ["body", "states"], "msg": message, "type": "value_error"}
    return InvalidRequest(f"states: {message}", [problem])


def _dump_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
