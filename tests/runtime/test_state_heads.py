"""State heads: their scores do not depend on scheduling, and they skip unneeded work."""

import gc
import weakref

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from compass import Limits, Settings
from compass.engine.linear import MergedLinear
from compass.errors import TooManyTokens, Unavailable
from compass.runtime.model import Model
from compass.runtime.model_runner import ModelRunner
from compass.versions.head_files import read_tensors
from harness import tiny
from tests.runtime.scoring import (
    LONG_STATE,
    assert_scores_close,
    build_request,
    run_request,
    score_request,
)

TEAM = {"team": tiny.TICKET["team"]}


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def base(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    tiny.write_checkpoint(directory, request.param, num_hidden_layers=8)
    return Model(tiny.build_version(directory, format="verify"), Settings(batch_tokens=64))


def add_state_head(base, layer, **options):
    return Model(tiny.build_tuned_version(base.version, layer=layer, **options), runner=base.runner)


def compute_reference_scores(model, state):
    """Apply the head to one transformers forward pass, with no engine, chunking or cache."""
    rendered = model.runner.renderer.render_request(state, {})
    [(key, head)] = model.version.spec.heads.items()
    output = model.runner.hf_model(torch.tensor([rendered.state_tokens]), output_hidden_states=True)
    hidden_states = output.hidden_states[head.layer][0, rendered.state_span.start :]
    weight = torch.tensor(read_tensors(model.version)[key])[: len(head.bias)]
    return {"team": (weight @ torch.cat([hidden_states.mean(0), hidden_states[-1]])).tolist()}


@settings(max_examples=5)
@example(length=0, ending="", layer=1, order=[0, 1, 2, 3])
@example(length=len(LONG_STATE), ending=" ", layer=2, order=[0, 1, 2, 3])
@example(length=200, ending="\n", layer=5, order=[3, 2, 1, 0])
@given(
    length=st.integers(0, len(LONG_STATE)),
    ending=st.sampled_from(["", ".", " ", "\n", "?\n"]),
    layer=st.integers(1, 7),
    order=st.permutations(range(4)),
)
def test_scores_do_not_depend_on_batching_chunking_or_caching(base, length, ending, layer, order):
    state = LONG_STATE[:length] + ending
    tuned, shallow = add_state_head(base, layer), add_state_head(base, 1)
    base.runner.prefix_cache.clear()
    untuned = score_request(base, build_request(state), tenant="separate")
    expected = compute_reference_scores(tuned, state)
    cases = [
        (shallow, build_request(state, TEAM), compute_reference_scores(shallow, state)),
        (tuned, build_request(state, TEAM), expected),
        (tuned, build_request(state), untuned | expected),
        (base, build_request(state), untuned),
    ]
    cases = [cases[index] for index in order]
    for model, request, scores in cases:  # sequentially, through the prefix cache
        assert_scores_close(score_request(model, request), scores)
    pending = [model.prepare_request(request, tenant="new") for model, request, _ in cases]
    for finished, (*_, scores) in zip(base.run_requests(pending), cases, strict=True):  # batched
        assert_scores_close(finished.compute_scores(), scores)


def test_shards_and_the_reference_engine_give_the_same_scores(base):
    tuned, request = add_state_head(base, 3), build_request(LONG_STATE)
    expected = score_request(tuned, request)
    shards = [run_request(tuned, request, shard=(index, 4)) for index in range(4)]
    scores = {name: row for shard in shards for name, row in shard.compute_scores().items()}
    assert_scores_close(scores, expected)
    assert [name for shard in shards for name in shard.heads] == ["team"]
    reference = Model(tuned.version, Settings(engine="reference", batch_tokens=64))
    assert_scores_close(score_request(reference, request), expected)


def test_question_that_merges_with_the_last_state_token_does_not_change_scores(tmp_path):
    tiny.write_checkpoint(tmp_path)
    (tmp_path / "decision.json").write_text("{}")
    template = "Text: {{ state }}{{ question.instructions }}"
    (tmp_path / "decision_template.jinja").write_text(template)
    tuned = Model(tiny.build_tuned_version(tiny.build_version(tmp_path, format="decision")))
    questions = TEAM | {"q": {"type": "noul", "instructions": "er"}}
    finished = run_request(tuned, build_request("the ord", questions))
    assert len(finished.schedules) == 2
    expected = compute_reference_scores(tuned, "the ord")
    assert_scores_close({"team": finished.compute_scores()["team"]}, expected)


def test_cached_prefix_is_reused_only_up_to_its_exit_layer(base):
    def count_cached_tokens(models, tenant):
        return [run_request(model, request, tenant=tenant).cached_tokens for model in models]

    request = build_request(LONG_STATE, TEAM)
    shallow, deep = add_state_head(base, 2), add_state_head(base, 6)
    assert count_cached_tokens((shallow, deep, base), "ascending") == [0, 0, 0]
    counts = count_cached_tokens((base, deep, shallow), "descending")
    assert [count > 0 for count in counts] == [False, True, True]
    assert run_request(shallow, request, tenant="ascending").computed_tokens == 0


def test_tokens_exit_at_the_head_layer_in_a_mixed_batch(base, monkeypatch):
    row_counts, call = [], MergedLinear.__call__
    third_mlp = base.runner.engine.backbone.layers[2].gate_up
    monkeypatch.setattr(
        MergedLinear,
        "__call__",
        lambda self, x: (self is third_mlp and row_counts.append(len(x))) or call(self, x),
    )
    shallow = add_state_head(base, 2).prepare_request(build_request("a", TEAM))
    deep = base.prepare_request(build_request("b", {"q": tiny.TICKET["urgent"]}))
    base.runner.run_chunks([shallow.next_chunk, deep.next_chunk])
    assert row_counts == [deep.next_chunk.token_count]


def test_question_with_a_state_head_is_neither_tokenized_nor_counted(base):
    oversized = {"q": tiny.TICKET["team"] | {"instructions": "z" * 100_000}}
    tuned = add_state_head(base, 1, questions=oversized)
    head_only = run_request(tuned, build_request("Charged twice.", oversized))
    rendered = base.runner.renderer.render_request("Charged twice.", {})
    assert head_only.input_tokens == len(rendered.state_tokens)
    mixed = run_request(tuned, build_request(LONG_STATE, oversized | TEAM))
    assert mixed.input_tokens == base.prepare_request(build_request(LONG_STATE, TEAM)).input_tokens
    with pytest.raises(TooManyTokens, match=r"The state has \d+ tokens; the limit is 100"):
        tuned.prepare_request(build_request(LONG_STATE, oversized), Limits(max_prompt_tokens=100))


def test_state_span_covers_the_state_and_the_next_token(base):
    """Stored heads were fitted on this span."""
    rendered = base.runner.renderer.render_request("The order", {})
    tokens = rendered.state_tokens[rendered.state_span.start : rendered.state_span.stop]
    assert base.runner.prompt_format.tokenizer.decode(tokens) in (" The order\n", " The order\n\n")


def test_versions_share_a_runner_until_all_are_garbage_collected(tmp_path):
    version = tiny.build_version(tiny.write_checkpoint(tmp_path))
    first, second = Model(version), Model(tiny.build_tuned_version(version))
    assert first.runner is second.runner
    assert Model(version, Settings(dtype="bfloat16")).runner is not first.runner
    runner_ref = weakref.ref(first.runner)
    del first, second
    gc.collect()
    assert runner_ref() is None


def test_runner_with_another_weights_key_is_rejected(base, tiny_checkpoint):
    with pytest.raises(Unavailable, match=r"does not match version\.weights_key"):
        Model(base.version, runner=ModelRunner(tiny.build_version(tiny_checkpoint)))
