import json
import random

import pytest

from compass import errors
from compass.contract import json_split
from compass.contract.limits import Limits
from compass.contract.wire import SystemOne
from compass.contract.wire.batch import Batch

QUESTIONS = b'{"q": {"type": "choice", "criteria": {"b": null, "a": "A"}}}'
LIMITS = Limits(max_request_tokens=100, max_nesting=6)


def build_body(*states, fields=b""):
    return b'{%b"states": [%b], "questions": %b}' % (fields, b" , ".join(states), QUESTIONS)


def generate_value(rng, depth=0):
    def generate_text():
        return "".join(rng.choices('[]{},:"\\ aé', k=rng.randrange(6)))

    if depth > 2 or rng.random() < 0.5:
        return generate_text()
    values = [generate_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return values if rng.random() < 0.5 else {generate_text(): value for value in values}


@pytest.mark.parametrize("block_bytes", [3, 2**18])
def test_split_items_agrees_with_the_json_parser(monkeypatch, block_bytes):
    monkeypatch.setattr(json_split, "_BLOCK_BYTES", block_bytes)
    rng = random.Random(0)
    for _ in range(200):
        values, max_count = (
            [generate_value(rng) for _ in range(rng.randint(1, 6))],
            rng.randint(1, 6),
        )
        text = json.dumps(values, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        items = json_split.split_items(text.encode(), b"[]", max_count)
        assert list(map(json.loads, items)) == values[: max_count + 1]


@pytest.mark.parametrize(
    ("state", "expected_type"),
    [
        (b'"text"', None),
        (b'{"b": [1, 2], "a": "\\ud83d"}', None),
        (b"[[[[[]]]]]", None),
        (b"[[[[[[]]]]]]", errors.InvalidRequest),
        (b"null", errors.InvalidRequest),
        (b"7", errors.InvalidRequest),
        (b'{"a": 1, "a": 2}', errors.InvalidRequest),
        (b'{"\\ud83d": 1, "\\ud83e": 2}', errors.InvalidRequest),
        (b"[NaN]", errors.InvalidJson),
        (b'"\xff"', errors.InvalidJson),
        (b'"%b"' % (b"a" * 20_000), errors.TooManyTokens),
        (b"[%b]" % b",".join([b"[]"] * 2000), errors.TooManyTokens),
    ],
    ids=range(12),
)
def test_a_state_is_parsed_as_in_a_single_request_and_fails_alone(state, expected_type):
    first, result, last = Batch.parse_request(build_body(b'"a"', state, b'"b"'), LIMITS).requests
    assert (first.state, last.state) == ("a", "b")
    assert first.questions is last.questions
    single_body = b'{"state": %b, "questions": %b}' % (state, QUESTIONS)
    if expected_type is None:
        assert result == SystemOne.parse_request(single_body, LIMITS).request
    else:
        assert type(result) is expected_type
        with pytest.raises(expected_type):
            SystemOne.parse_request(single_body, LIMITS)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"[]", 422, "states: is required"),
        (build_body(), 422, "at least one state"),
        (b'{"states": "a", "questions": %b}' % QUESTIONS, 422, "should be an array"),
        (b'{"states": ["a"]}', 422, "questions: Field required"),
        (build_body(b'"a"', fields=b'"state": "a",'), 422, "no `state`"),
        (build_body(b'"a"', fields=b'"states": ["a"],'), 422, "appears twice"),
        (build_body(b'"a"', fields=b'"user": 1,'), 422, "user"),
        (build_body(b'"a"', fields=b'"model": "jev-1", "images": [1],'), 422, "images"),
        (build_body(b'"a"', b""), 400, "not valid JSON"),
        (build_body(b'"a"', b"{", b'"b"'), 400, "not valid JSON"),
        (build_body(b'"a"')[:-1], 400, "not valid JSON"),
        (build_body(*[b'"a"'] * 257), 413, "max_batch_states=256"),
        (build_body(*[b"[%b]" % b",".join([b"1"] * 100)] * 9), 413, "brackets and commas"),
    ],
    ids=range(13),
)
def test_an_error_outside_the_states_fails_the_batch(body, status, message):
    with pytest.raises(errors.CompassError, match=message) as error:
        Batch.parse_request(body, LIMITS)
    assert error.value.status == status


def test_the_body_limit_counts_the_questions_for_each_state():
    limits = Limits(max_body_bytes=4000)
    assert len(Batch.parse_request(build_body(*[b'"a"'] * 4), limits).requests) == 4
    with pytest.raises(errors.BodyTooLarge, match="each of 5 states"):
        Batch.parse_request(build_body(*[b'"a"'] * 5), limits)


@pytest.mark.parametrize(
    "body",
    [
        b"\xef\xbb\xbf" + build_body(b'"a"', b'"b"') + b"\n",
        build_body(b'"a"', b'"b"').replace(b"states", b"st\\u0061tes"),
        build_body(b'"a"', b'"b"', fields=b'"model": "jev-1", "user": {"states": [1]},'),
    ],
)
def test_equivalent_bodies_give_the_same_states(body):
    assert [request.state for request in Batch.parse_request(body, LIMITS).requests] == ["a", "b"]
