"""Decompress and parse request bodies. Each limit is checked before the work that it bounds."""

import codecs
import json
import math
import re
import reprlib
import zlib
from collections import Counter
from compression import zstd
from typing import Any

import numpy as np
from pydantic import BaseModel

from compass.contract.limits import Limits
from compass.contract.request import Request, validate_request
from compass.contract.surrogates import replace_surrogates
from compass.errors import (
    BodyTooLarge,
    InvalidJson,
    InvalidRequest,
    TooManyTokens,
    UnsupportedEncoding,
)

SMALL_BODY_BYTES = 2**16
"""A body up to this size is parsed in a few milliseconds, regardless of its content."""

_GZIP_WBITS = zlib.MAX_WBITS | 16  # the 16 makes zlib expect gzip's header
_MAX_FRAMES = 16  # millions of empty frames would take seconds and produce no output
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_OPTION_FIELDS = ("criteria", "choices", "levels")  # System One has the first, OpenAI the others
_TEXT_FIELDS = ("state", "input", "questions")
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")

# These give a lower bound on the token count without a tokenizer. A real token has at most two or
# three delimiters (brackets and commas), and an option needs a name and two separators.
_MAX_DELIMITERS_PER_TOKEN = 8
_MAX_COMMAS_PER_TOKEN = 2
_MIN_TOKENS_PER_OPTION = 3
_MAX_CHARS_PER_TOKEN = 128  # as in a run of spaces


def check_size(size: int, limits: Limits, subject: str = "The body") -> None:
    if size > limits.max_body_bytes:
        raise BodyTooLarge(
            f"{subject} has at least {size} bytes; the limit is {limits.max_body_bytes}."
        )


def decompress_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Decode the `Content-Encoding` of `body`, returning at most `max_bytes` + 1 bytes."""
    if encoding not in ("gzip", "x-gzip", "zstd"):
        raise UnsupportedEncoding(
            f"Content-Encoding {reprlib.repr(encoding)} is not supported; use gzip or zstd."
        )
    output = b""
    for _ in range(_MAX_FRAMES):
        frame = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(_GZIP_WBITS)
        try:
            output += frame.decompress(body, max_bytes + 1 - len(output))
        except (zlib.error, zstd.ZstdError) as error:
            raise InvalidJson(f"The body is not valid {encoding}: {error}") from None
        if len(output) > max_bytes:
            return output
        if not frame.eof:
            raise InvalidJson(f"The body's {encoding} data is truncated.")
        if not (body := frame.unused_data):
            return output
    raise InvalidJson(f"The body has more than {_MAX_FRAMES} {encoding} frames.")


def parse_objects(data: object, limits: Limits) -> Request:
    """Validate a request of Python objects with the same checks as an HTTP request."""
    try:
        text = json.dumps(data, ensure_ascii=False, default=_serialize_model)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidJson(f"The request is not JSON serializable: {error}") from None
    # UTF-8 cannot encode a lone surrogate, so it is written as a JSON escape sequence.
    return validate_request(decode_request(text.encode(errors="backslashreplace"), limits))


def decode_request(body: bytes, limits: Limits) -> Any:
    """Parse a request in any wire format, and reject it if it must exceed `max_request_tokens`."""
    data = _decode_json(body, limits)
    option_count = _count_options(data)
    _check_min_tokens(option_count * _MIN_TOKENS_PER_OPTION, f"{option_count} options", limits)
    if len(body) > _MAX_CHARS_PER_TOKEN * limits.max_request_tokens and isinstance(data, dict):
        char_count = _count_chars([data.get(field) for field in _TEXT_FIELDS])
        _check_min_tokens(char_count // _MAX_CHARS_PER_TOKEN, f"{char_count} characters", limits)
    return data


def load_json(body: bytes, limits: Limits) -> Any:
    """Parse arbitrary JSON under `limits`, replacing lone surrogates with U+FFFD."""
    data = _decode_json(body, limits)
    return replace_surrogates(data) if _SURROGATE_ESCAPE.search(body) else data


def count_delimiters(body: bytes) -> int:
    """Count the brackets and commas outside strings, which bound the memory of parsed JSON."""
    return len(_extract_delimiters(body))


def get_max_delimiters(limits: Limits) -> int:
    return _MAX_DELIMITERS_PER_TOKEN * limits.max_request_tokens


def _decode_json(body: bytes, limits: Limits) -> Any:
    """Parse strict JSON: duplicate keys, NaN and infinity are rejected."""
    check_size(len(body), limits)
    _check_structure(body, limits)
    try:
        return _DECODER.decode(body.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeError as error:
        raise InvalidJson(f"The body is not valid UTF-8 text: {error}") from None
    except ValueError as error:
        raise InvalidJson(f"The body is not valid JSON: {error}") from None


def _count_options(data: Any) -> int:
    """`data` is not yet validated, so values of the wrong type are skipped."""
    questions = data.get("questions") if isinstance(data, dict) else None
    if isinstance(questions, dict):
        questions = list(questions.values())
    if not isinstance(questions, list):
        return 0
    return sum(
        len(question[field])
        for question in questions
        if isinstance(question, dict)
        for field in _OPTION_FIELDS
        if isinstance(question.get(field), (dict, list))
    )


def _count_chars(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return sum(map(_count_chars, value))
    return len(value) if isinstance(value, str) else 0


def _check_structure(body: bytes, limits: Limits) -> None:
    """Check the nesting depth and the value count of `body` without parsing it."""
    has_few_values = len(body) <= SMALL_BODY_BYTES or body.count(b",") <= limits.max_request_tokens
    if has_few_values and body.count(b"[") + body.count(b"{") <= limits.max_nesting:
        return
    delimiters = _extract_delimiters(body)
    head = delimiters[: get_max_delimiters(limits)]  # more is rejected
    opens, closes = (head == ord("[")) | (head == ord("{")), (head == ord("]")) | (head == ord("}"))
    depth = int((opens.astype(np.int32) - closes).cumsum().max(initial=0))
    if depth > limits.max_nesting:
        raise InvalidRequest(
            f"The body is nested {depth} levels deep; the limit is {limits.max_nesting}."
        )
    comma_count = int(np.count_nonzero(delimiters == ord(",")))
    _check_min_tokens(comma_count // _MAX_COMMAS_PER_TOKEN, f"over {comma_count} values", limits)
    count = len(delimiters)
    _check_min_tokens(count // _MAX_DELIMITERS_PER_TOKEN, f"{count} brackets and commas", limits)


def _extract_delimiters(body: bytes) -> np.ndarray:
    """Return the brackets, braces and commas of `body` that are outside JSON strings, in order."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    punctuation = np.frombuffer(unescaped.translate(None, _NOT_PUNCTUATION), np.uint8)
    is_quote = punctuation == ord('"')
    in_string = np.logical_xor.accumulate(is_quote) | is_quote
    return punctuation[~in_string]


def _check_min_tokens(min_tokens: int, description: str, limits: Limits) -> None:
    if min_tokens > limits.max_request_tokens:
        raise TooManyTokens(
            f"The request has {description}, and so at least {min_tokens} tokens; "
            f"the limit is {limits.max_request_tokens}."
        )


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidRequest(f"The key {reprlib.repr(key)} appears twice in one object.")
    return result


def _parse_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


_DECODER = json.JSONDecoder(
    object_pairs_hook=_build_unique_dict, parse_float=_parse_float, parse_constant=_parse_float
)


def _serialize_model(value: object) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    raise TypeError(f"{type(value).__name__} is not a JSON type")
