"""The kernels in Triton's interpreter, against the reference engine.

test_kernels.py runs this in a subprocess, because Triton selects its interpreter at import:

    TRITON_INTERPRET=1 python -m tests.engine.kernel_check RANDOM_BATCH_COUNT
"""

import sys
from dataclasses import replace
from functools import cache

import torch
from fla.ops.gated_delta_rule import chunk_fwd_intra
from hypothesis import given, settings
from triton.runtime import interpreter

from compass.engine.backbone import Backbone
from compass.engine.cuda.graphs import KernelEngine
from compass.engine.cuda.kernel_configs import DeviceInfo, get_default_configs
from compass.engine.planning.chunked_prefill import PrefillSchedule, PrefillSpec
from compass.engine.planning.prefix_cache import PrefixCache
from compass.engine.planning.prefix_tree import Node, PooledChunk, Prefix, Tree
from compass.engine.reference import ReferenceEngine
from compass.runtime.heads import compute_state_features
from harness import tiny
from tests import conftest  # noqa: F401  (the seeded profile)
from tests.engine.strategies import (
    assert_close,
    build_trees,
    check_overlapping_passes,
    generate_batches,
)


def speed_up_interpreter():
    """Remove the interpreter's work that has no effect on a result."""
    # It computes an overflow check for each integer operation, but asserts it only with `debug`.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It patches `triton.language` on each call of a device function. Once for a launch is enough.
    interpreter._patch_lang = patch_language = cache(interpreter._patch_lang)
    launch_grid = interpreter.GridExecutor.__call__

    def launch_with_new_patches(*args, **kwargs):
        patch_language.cache_clear()
        return launch_grid(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_with_new_patches


def build_engines():
    """Return the kernel engine and the reference, on a model with two layers of each type."""
    for kernel in vars(chunk_fwd_intra).values():  # autotuning needs a GPU to time
        tuner = getattr(kernel, "fn", None)
        if hasattr(tuner, "configs"):
            tuner.configs = tuner.configs[:1]
    # New tensors start as NaN, so reading an uninitialized row or slot corrupts the result.
    torch.use_deterministic_algorithms(True)
    model = tiny.build_model(
        "qwen3_5",
        layer_types=["linear_attention", "full_attention"] * 2,
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=32,  # two blocks of columns
        linear_value_head_dim=32,
    )
    backbone = Backbone(model, range(40))
    configs = get_default_configs(backbone, DeviceInfo("interpreter", 2**15))
    engine = KernelEngine(backbone, 1024, configs)
    return engine, ReferenceEngine(model, range(40))


def build_leaf(*tokens):
    return Node(list(tokens), is_output=True)


def check_state_pooling(engine, reference):
    """Check a state's pooled hidden states on early exit, across chunks and after a cache hit."""
    tokens, span, prefix_cache = list(range(300, 390)), range(3, 88), PrefixCache(10**8)
    unchunked = PooledChunk(span)
    reference.run_batch([Tree(Node(tokens), pooled=unchunked)])
    # The first pass has no attention layer. The last reuses what the full-depth pass cached.
    for exit_layer, cached_count in ((1, 0), (2, 0), (None, 0), (3, 90)):
        root = Node(tokens, [] if exit_layer else [build_leaf(1, 2)])
        spec = PrefillSpec(root, span, True, () if exit_layer else (2,), exit_layer)
        schedule = PrefillSchedule(spec, prefix_cache, "", 64)
        for chunk in schedule:
            unrelated = Tree(Node([7, 8, 9]), pooled=PooledChunk(range(1, 3)))
            output = engine.run_batch([unrelated, *chunk.trees], exit_layer)
            schedule.finish_chunk(chunk)
            if chunk.output_count:
                assert_close(output, reference.run_batch(chunk.trees))
        assert schedule.cached_tokens == cached_count
        for layer in range(1, (exit_layer or 3) + 1):
            actual = compute_state_features(schedule.pooled_chunks, layer, "state mean and last")
            assert_close(actual, compute_state_features([unchunked], layer, "state mean and last"))


def main(random_batch_count):
    speed_up_interpreter()
    engine, reference = build_engines()
    check_state_pooling(engine, reference)
    check_overlapping_passes(engine, reference, atol=1e-4)

    def check_trees(*trees):
        assert_close(engine.run_batch(trees), reference.run_batch(trees))

    # Segments shorter than the convolution, at each depth and after cached prefixes.
    first = Prefix(list(range(70)))
    second = Prefix([9], first)
    question = Node([4], [build_leaf(5), build_leaf(6, 7)], is_output=True)
    root = Node(first.tokens, [question, build_leaf(8)])
    check_trees(Tree(build_leaf(1, 2)), Tree(root, new_prefix=first))
    check_trees(Tree(build_leaf(*second.tokens), first, second), Tree(question, first))
    # More scans than run in parallel, in one tile.
    check_trees(*(Tree(Node([token], [build_leaf(3)]), second) for token in range(5)))
    # Segments of several chunks at each depth. A tile begins in one question and ends in the next.
    long_question = Node(list(range(200, 300)), [build_leaf(1), build_leaf(*range(300, 370))])
    root = Node(list(range(100, 170)), [build_leaf(2), long_question, build_leaf(*range(65))])
    check_trees(Tree(root, first))

    @settings(max_examples=random_batch_count)
    @given(generate_batches())
    def check_random_batch(batch):
        check_trees(*build_trees(engine, batch))

    check_random_batch()


if __name__ == "__main__":
    main(int(sys.argv[1]))
