"""Backticked paths: which items a question is read with, and the scores of narrowed states."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compass import Compass, Limits
from compass.contract.tuned import compute_wording_key
from compass.errors import TooManyTokens
from compass.runtime.model import Model
from compass.runtime.paths.narrowing import StateNarrower
from compass.versions.spec import Head, Similarity
from harness import tiny
from tests.runtime.scoring import (
    LONG_STATE,
    assert_scores_close,
    build_request,
    derive_version,
    run_request,
    score_request,
)

TEXTS = [
    "My order has not arrived yet.",
    "Please refund the second charge.",
    "The app crashes whenever I log in.",
]
INBOX = {"inbox": [{"id": f"m{i}", "text": text} for i, text in enumerate(TEXTS)], "policy": "None"}
CHAT = {
    "chat": [
        {"role": "system", "content": "Be polite."},
        {"role": "user", "content": "The kettle that you sent is broken."},
        {"role": "assistant", "content": "Shall we send you a replacement?"},
        {"role": "user", "content": "Yes, please."},
    ]
}
JSON_VALUES = st.recursive(
    st.none() | st.integers(0, 3) | st.sampled_from(["a", "r1", "Yes"]),
    lambda children: (
        st.lists(children, max_size=4)
        | st.dictionaries(st.sampled_from(["r0", "r1", "r2", "id", "role", "0"]), children)
    ),
    max_leaves=20,
)


def build_noul(instructions):
    return {"type": "noul", "instructions": instructions}


def narrow_state(state, question):
    request = build_request(
        state, {"q": build_noul(question) if type(question) is str else question}
    )
    narrower = StateNarrower(request.state)
    return narrower.build_state(narrower.select_items(request.questions).get("q", ()))


@pytest.mark.parametrize(
    ("instructions", "indices"),
    [
        ("Is `inbox[1].text` spam?", [1]),
        ("Does `inbox.1` need a reply within 2 days?", [1]),
        ("Is `state.inbox[2]['text']` longer than 5 words?", [2]),
        ({"question": 'Is `$["inbox"][0]` about a duplicate charge?'}, [0]),
        ("Does `inbox[1].text` conflict with the policy?", [1]),
        ("Is `inbox[2].text` a duplicate of `inbox[0].text`?", [0, 2]),
        ("Was `inbox[2]` written by the sender of M0?", [0, 2]),
    ],
)
def test_question_keeps_the_named_items_and_every_other_field(instructions, indices):
    expected = {"policy": "None", "inbox": {str(i): INBOX["inbox"][i] for i in indices}}
    assert json.dumps(narrow_state(INBOX, build_noul(instructions))) == json.dumps(expected)


def test_question_that_needs_the_other_items_keeps_the_whole_state():
    questions = [
        "Is any of these spam?",
        "Is `inbox[1].text` a duplicate?",
        "Does `inbox[1].text` repeat an earlier message?",
        "Is `inbox[1]` the most urgent?",
        "Is `inbox[1].text` the longest?",
        "Is `inbox[1]` ruder than the rest?",
        "Does `inbox[1]` answer the question before it?",
        "Is `inbox[1]` contradicted by a message?",
        "Does `inbox` have a reply to `inbox[1]`?",
        "Does `inbox[*].text` mention what `inbox[1].text` does?",
        "Given `state`, is `inbox[1]` urgent?",
        "Is `inbox[3]` or `outbox[0]` spam?",
        {
            "type": "choice",
            "instructions": "Label `inbox[1]`",
            "criteria": {"a": "Like no other row"},
        },
        {"type": "noul", "instructions": "Flag `inbox[1]`?", "criteria": {"true": "Already seen"}},
    ]
    assert [question for question in questions if narrow_state(INBOX, question) != INBOX] == []


def test_options_of_a_choice_are_not_mistaken_for_other_items():
    criteria = {"billing": "Duplicate payments", "other": "None of the other options fits"}
    question = {"type": "choice", "instructions": "Pick the best team for `inbox[1]`."}
    assert list(narrow_state(INBOX, question | {"criteria": criteria})["inbox"]) == ["1"]


@pytest.mark.parametrize(
    ("state", "instructions", "expected"),
    [
        ({"rows": {"r0": "a", "r1": "b"}}, "Is `rows.r1` ok?", {"rows": {"r1": "b"}}),
        ({"q": "?", "p1": "a", "p2": "b", "p3": "c"}, "Is `p2` ok?", {"q": "?", "p2": "b"}),
        (["a", "b"], "Is `[1]` ok?", {"1": "b"}),
        ({"t": [3, 9]}, "Is `t[1]` over 5?", {"t": {"1": 9}}),
        ({"t": [3, 9]}, "Is `t[1]` high?", None),
        ({"subject": "a", "body": "b", "sender": "c"}, "Is `body` ok?", None),
        ({"sentence1": "a", "sentence2": "b"}, "Is `sentence2` entailed?", None),
        ({"old": {"body": "a"}, "new": {"body": "b"}}, "Is `new.body` kinder?", None),
        ({"table": [["name", "due"], ["a", 1], ["b", 2]]}, "Is `table[2]` due?", None),
        (
            {"jobs": [{"id": 1}, {"id": 2}, {"id": 3, "size": 2, "parent": 1}]},
            "Can `jobs[2]` start?",
            {"jobs": {"0": {"id": 1}, "2": {"id": 3, "size": 2, "parent": 1}}},
        ),
        (
            {"users": [{"tags": ["a", "b"], "age": 7}, {"tags": []}]},
            "Is `users[0].tags[1]` ok?",
            {"users": {"0": {"age": 7, "tags": {"1": "b"}}}},
        ),
        ("`a[0]`", "Is `[0]` ok?", None),
    ],
)
def test_only_like_items_are_omitted(state, instructions, expected):
    assert narrow_state(state, instructions) == (expected or state)


def test_dialogue_keeps_the_context_that_a_turn_needs():
    assert list(narrow_state(CHAT, "Is `chat[1]` a complaint?")["chat"]) == ["0", "1"]
    assert list(narrow_state(CHAT, "Does `chat[3]` want a kettle?")["chat"]) == ["0", "2", "3"]
    assert narrow_state(CHAT, "Is `chat[2].content` helpful?") == CHAT
    reply = {"role": "user", "content": "I would be glad to have one."}
    state = {"chat": [*CHAT["chat"][:3], reply]}
    assert list(narrow_state(state, "Does `chat[3]` want a kettle?")["chat"]) == ["0", "2", "3"]


@given(JSON_VALUES, st.data())
def test_path_has_the_same_value_in_the_narrowed_state(content, data):
    state = value = {"root": content}
    path = []
    while isinstance(value, (dict, list)) and value and (not path or data.draw(st.integers(0, 4))):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        path.append(data.draw(st.sampled_from(keys)))
        value = value[path[-1]]
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    original, actual = json.dumps(state), narrow_state(state, f"Is `{text[1:]}` 1?")
    for key in path:
        actual = actual[key if isinstance(actual, list) else str(key)]
    assert json.dumps(actual) == json.dumps(value)
    assert json.dumps(state) == original


QUESTIONS = {
    "first": build_noul("Is `inbox[0].text` spam?"),
    "whole": tiny.TICKET["urgent"],
    "team": tiny.TICKET["team"] | {"instructions": "Who handles `inbox[2]`?"},
    "turn": build_noul("Is `chat[1]` rude?"),
    "pair": build_noul("Is `inbox[1]` like `inbox[2]`?"),
    "again": build_noul("Is `inbox[0]` polite?"),
}


def narrow_model(base, **fields):
    return Model(derive_version(base.version, narrows_paths=True, **fields), runner=base.runner)


@settings(max_examples=4)
@given(
    names=st.lists(st.sampled_from(list(QUESTIONS)), min_size=3, unique=True),
    policy_length=st.sampled_from([0, 200]),
    shard_count=st.integers(1, 3),
)
def test_answer_is_that_of_its_narrowed_state_alone(
    chunked, unchunked, names, policy_length, shard_count
):
    state = INBOX | CHAT | {"policy": LONG_STATE[:policy_length]}
    request = build_request(state, {name: QUESTIONS[name] for name in names})
    model, expected = narrow_model(chunked), {}
    for name in names:
        narrowed = narrow_state(state, QUESTIONS[name])
        expected |= score_request(unchunked, build_request(narrowed, {name: QUESTIONS[name]}))
    shards = [run_request(model, request, shard=(i, shard_count)) for i in range(shard_count)]
    scores = [pair for shard in shards for pair in shard.compute_scores().items()]
    assert len(scores) == len(names)
    assert_scores_close(dict(scores), expected)
    assert {s.input_tokens for s in shards} == {unchunked.prepare_request(request).input_tokens}


def test_other_fields_are_computed_once(unchunked):
    state = {"rows": [f"text {i}" for i in range(20)], "policy": LONG_STATE}
    request = build_request(state, {str(i): build_noul(f"Is `rows[{i}]` ok?") for i in range(20)})
    pending = narrow_model(unchunked).prepare_request(request)
    assert pending.remaining_tokens < 2 * pending.input_tokens


def test_repeated_text_is_limited_in_every_shard(unchunked):
    names = [letter * 2 for letter in "ghijklmnopqr"]
    state = {name: ["a", "b"] for name in names} | {"policy": LONG_STATE * 2}
    request = build_request(state, {name: build_noul(f"`{name}[0]`?") for name in names})
    limits = Limits(max_request_tokens=unchunked.prepare_request(request).input_tokens)
    for shard in [(0, 1), (11, 12)]:
        with pytest.raises(TooManyTokens, match="paths select"):
            narrow_model(unchunked).prepare_request(request, limits, shard=shard)


def test_question_head_reads_the_narrowed_state_and_state_head_the_whole(unchunked):
    questions = {"first": QUESTIONS["first"], "team": QUESTIONS["team"]}
    request = build_request(INBOX, questions)
    tuned = tiny.build_tuned_version(unchunked.version, questions={"team": QUESTIONS["team"]})
    question = request.questions["first"]
    head = Head(scale=2.0, bias=[1.0, 0.0], id="first", question=question)
    tuned = derive_version(tuned, heads=tuned.spec.heads | {compute_wording_key(question): head})
    plain = Model(tuned, runner=unchunked.runner)
    narrowed = build_request(narrow_state(INBOX, QUESTIONS["first"]), questions)
    expected = score_request(plain, request) | {"first": score_request(plain, narrowed)["first"]}
    assert_scores_close(score_request(narrow_model(plain), request), expected)


def test_similarities_of_a_narrowed_choice_ignore_the_other_items(unchunked, tiny_encoder):
    fields = {"encoder": tiny_encoder, "narrows_paths": True}
    similarity = Similarity(weight=50, shortlist_size=2)
    question = QUESTIONS["team"] | {"criteria": dict.fromkeys(["order", "refund", "crash", "app"])}

    def get_probabilities(first_text, **overrides):
        version = derive_version(
            unchunked.version, **fields | {"similarity": similarity} | overrides
        )
        state = {"inbox": [first_text, *TEXTS[1:]]}
        return Compass(version).decide(state, {"q": question}).answers["q"].probabilities

    expected = get_probabilities("order")
    assert get_probabilities("refund refund refund") == pytest.approx(expected, abs=1e-4)
    assert get_probabilities("order", similarity=None) != pytest.approx(expected, abs=1e-2)
