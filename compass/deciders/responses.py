"""Parses HTTP responses from Compass, from TypeSafe or from a proxy."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Annotated, Any

import httpx
from pydantic import BaseModel, Field, ValidationError

from compass import errors
from compass.contract.request import Question, Request
from compass.contract.response import (
    FALLBACK_TOKENS_HEADER,
    Answer,
    Response,
    apply_flag_headers,
    check_probability_sum,
    get_distribution,
)
from compass.deciders.address import ServerAddress
from compass.errors import CompassError, ModelError, Unavailable, UsageError

BUSY_STATUSES = (429, 502, 503, 529)
_REQUEST_ERRORS: dict[int, type[CompassError]] = {
    400: UsageError,
    408: errors.DeadlineExceeded,
    413: errors.BodyTooLarge,
    422: errors.InvalidRequest,
    500: ModelError,
    504: errors.DeadlineExceeded,
}
_CLIENT_WIDE_STATUSES = (401, 429, 529)  # they concern the key or the load, never one request
_PERMANENT_STATUSES = (400, 413, 422)
_MAX_QUOTED_CHARS = 200


class _StateMetadata(BaseModel):
    status: int
    headers: dict[str, str]


class _BatchBody(BaseModel):
    results: list[Annotated[Response | dict[str, Any], Field(union_mode="left_to_right")]]
    x_metadata: list[_StateMetadata]


def parse_response(
    response: httpx.Response, request: Request, address: ServerAddress
) -> Response | CompassError:
    if not response.is_success:
        return parse_error(response, address)
    try:
        result = Response.model_validate_json(response.content)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "body"
        return ModelError(f"Invalid System One response ({location}: {first_error['msg']}).")
    return validate_response(result, response.headers, request)


def parse_batch_response(
    response: httpx.Response, requests: Sequence[Request], address: ServerAddress
) -> list[Response | CompassError | None] | None:
    """Return each state's result, or None for a state whose error may be transient.

    Return None if the batch failed as a whole.
    """
    try:
        body = _BatchBody.model_validate_json(response.content)
    except ValidationError:
        return None
    if not (response.is_success and len(body.results) == len(body.x_metadata) == len(requests)):
        return None
    results: list[Response | CompassError | None] = []
    for request, result, metadata in zip(requests, body.results, body.x_metadata, strict=True):
        if isinstance(result, Response):
            results.append(validate_response(result, metadata.headers, request))
        elif metadata.status in _PERMANENT_STATUSES:
            error_response = httpx.Response(metadata.status, json=result, request=response.request)
            results.append(parse_error(error_response, address))
        else:
            results.append(None)
    return results


def validate_response(
    result: Response, headers: Mapping[str, str], request: Request
) -> Response | CompassError:
    """Check that `result` answers `request`. `headers` are its own, even within a batch."""
    for question_id, question in request.questions.items():
        probabilities = _get_probabilities(result.answers.get(question_id), question)
        if probabilities is None:
            return ModelError(f"The response has no complete answer to {question_id!r}.")
        try:
            check_probability_sum(question_id, probabilities)
        except ModelError as error:
            return error
    apply_flag_headers(result.answers, request.questions, headers)
    if (token_count := headers.get(FALLBACK_TOKENS_HEADER, "")).isdecimal():
        usage = result.usage.model_copy(update={"fallback_tokens": int(token_count)})
        return result.model_copy(update={"usage": usage})
    return result


def parse_error(response: httpx.Response, address: ServerAddress) -> CompassError:
    """Return an error that concerns this request alone. Raise one that concerns all requests."""
    status, message = response.status_code, _extract_message(response)
    is_html = response.text.lstrip().startswith("<")  # from a firewall, which checks no API key
    if status == 401 or (status == 403 and not is_html):
        variables = " or ".join(address.list_key_variables())
        raise errors.Unauthorized(f"{address} requires a key in {variables} ({status}): {message}")
    if response.has_redirect_location:
        raise UsageError(
            f"{address} redirects to {response.headers['location'][:_MAX_QUOTED_CHARS]}. Redirects "
            "are not followed, to protect keys and states. Pass that URL if you trust it."
        )
    if status in BUSY_STATUSES:
        raise Unavailable(f"{address} is busy beyond the retry timeout ({status}): {message}")
    if message.lower().startswith("unknown model") or '"unknown_model"' in response.text:
        raise errors.UnknownModel(message)
    if status not in _REQUEST_ERRORS:
        error_class = Unavailable if response.is_server_error else UsageError
        raise error_class(format_error(response, address))
    if '"max_tokens_exceeded"' in response.text:
        return errors.TooManyTokens(message)
    return _REQUEST_ERRORS[status](message)


def has_unknown_scope(response: httpx.Response) -> bool:
    """Whether the error status, such as 403 or 520, may concern one request or all of them."""
    known_statuses = (*_REQUEST_ERRORS, *_CLIENT_WIDE_STATUSES)
    return not response.is_success and response.status_code not in known_statuses


def format_error(response: httpx.Response, address: ServerAddress) -> str:
    url = address.origin + response.url.path
    return f"{url} returned {response.status_code}: {_extract_message(response)}"


def parse_retry_after(response: httpx.Response) -> float | None:
    """Return the seconds in `retry-after-ms`, or else in `Retry-After`, which may be a date."""
    for header, unit_s in [("retry-after-ms", 0.001), ("retry-after", 1)]:
        with suppress(KeyError, ValueError):
            if math.isfinite(delay := float(response.headers[header])):
                return delay * unit_s
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(response.headers["retry-after"]).timestamp() - time.time()
    return None


def _get_probabilities(answer: Answer | None, question: Question) -> list[float] | None:
    """Return them in any order, or None unless `answer` has exactly the options of `question`."""
    if answer is None or answer.type != question.type:
        return None
    if answer.type == "noul":
        return get_distribution(question, answer)
    # Building `question.options` would take half of the time to parse a large choice's answer.
    keys = (question.criteria if question.type == "choice" else dict(question.options)).keys()
    if answer.probabilities.keys() != keys or str(answer.verdict) not in keys:
        return None
    return list(answer.probabilities.values())


def _extract_message(response: httpx.Response) -> str:
    """Return the reason in Compass's `error`, in TypeSafe's `detail`, or in a proxy's page."""
    try:
        text = _format_detail(response.json())
    except ValueError:
        text = response.text[:_MAX_QUOTED_CHARS]
    return " ".join(text.split()) or response.reason_phrase


def _format_detail(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_format_detail, value))
    if isinstance(value, dict):
        if "msg" in value:
            return f"{'.'.join(map(str, value.get('loc') or ['body']))}: {value['msg']}"
        for key in ("error", "detail", "message"):
            if value.get(key):
                return _format_detail(value[key])
    return str(value)
