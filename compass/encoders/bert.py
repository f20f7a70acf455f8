"""A forward pass of BERT over packed windows, with no padding and no attention mask."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_MEMORY_BOUND_ROWS = 96

type _Operation = Callable[[Tensor], Tensor]


class _Layer(NamedTuple):
    """Plain functions, since a module's call costs as much as its work on one short text."""

    qkv: _Operation
    attention_output: _Operation
    attention_norm: _Operation
    up: _Operation
    activation: _Operation
    down: _Operation
    output_norm: _Operation

    @classmethod
    def from_module(cls, layer: Any) -> _Layer:
        attention = layer.attention.self
        return cls(
            _merge_linear(attention.query, attention.key, attention.value),
            _merge_linear(layer.attention.output.dense),
            _bind_norm(layer.attention.output.LayerNorm),
            _merge_linear(layer.intermediate.dense),
            layer.intermediate.intermediate_act_fn.forward,
            _merge_linear(layer.output.dense),
            _bind_norm(layer.output.LayerNorm),
        )


class PackedBert:
    """Replaces a sentence-transformers model's first module, and runs the others as they are."""

    @staticmethod
    def supports(model: Any) -> bool:
        transformer, *modules = model
        is_bert = type(getattr(transformer, "auto_model", None)).__name__ == "BertModel"
        return is_bert and all(getattr(module, "include_prompt", True) for module in modules)

    def __init__(self, model: Any) -> None:
        transformer, *self._modules = model
        bert = transformer.auto_model
        self._device, self._head_count = bert.device, bert.config.num_attention_heads
        embeddings = bert.embeddings
        self._words = embeddings.word_embeddings.weight.data
        self._positions = (
            embeddings.position_embeddings.weight + embeddings.token_type_embeddings.weight[0]
        )
        self._input_norm = _bind_norm(embeddings.LayerNorm)
        self._layers = list(map(_Layer.from_module, bert.encoder.layer))

    def embed_tokens(self, windows: Sequence[list[int]]) -> Tensor:
        """Return [windows, size]. Adjacent windows of equal length share an attention call."""
        shapes = [(len(list(group)), length) for length, group in groupby(map(len, windows))]
        sizes = [count * length for count, length in shapes]

        def map_groups(function: Callable[[Tensor, int, int], Tensor], x: Tensor) -> Tensor:
            if len(shapes) == 1:
                return function(x, *shapes[0])
            groups = zip(x.split(sizes), shapes, strict=True)
            return torch.cat([function(group, *shape) for group, shape in groups])

        positions = chain.from_iterable(range(len(window)) for window in windows)
        indices = torch.tensor([[*chain.from_iterable(windows)], [*positions]], device=self._device)
        x = F.embedding(indices[0], self._words).add_(F.embedding(indices[1], self._positions))
        x = self._input_norm(x)
        for layer in self._layers:
            attended = map_groups(self._attend, layer.qkv(x))
            x = layer.attention_norm(layer.attention_output(attended).add_(x))
            x = layer.output_norm(layer.down(layer.activation(layer.up(x))).add_(x))
        return map_groups(self._pool, x)

    def _attend(self, qkv: Tensor, count: int, length: int) -> Tensor:
        q, k, v = qkv.view(count, length, 3, self._head_count, -1).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(q, k, v)
        return attended.transpose(1, 2).reshape(count * length, -1)

    def _pool(self, x: Tensor, count: int, length: int) -> Tensor:
        features = {"token_embeddings": x.view(count, length, -1)}
        for module in self._modules:
            features = module.forward(features)
        return features["sentence_embedding"]


def _bind_norm(norm: Any) -> _Operation:
    shape, weight, bias = norm.normalized_shape, norm.weight.data, norm.bias.data
    return partial(torch.layer_norm, normalized_shape=shape, weight=weight, bias=bias, eps=norm.eps)


def _merge_linear(*layers: Any) -> _Operation:
    weight = torch.cat([layer.weight for layer in layers])
    bias = torch.cat([layer.bias for layer in layers])
    if not (weight.is_cpu and "fbgemm" in torch.backends.quantized.supported_engines):
        return partial(F.linear, weight=weight, bias=bias)
    # A short text is bound by reading the weights, so FBGEMM stores them as float16. A batch is
    # faster in MKL. Both multiply the same values in float32, so no row depends on another.
    weight = weight.half().float()
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply, transposed = torch.ops.quantized.linear_dynamic_fp16.default, weight.T.contiguous()
    return lambda x: (
        multiply(x, packed)
        if len(x) <= _MAX_MEMORY_BOUND_ROWS
        else torch.addmm(bias, x, transposed)
    )
