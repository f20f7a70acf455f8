"""Loads a version's heads, and selects their features from the model's hidden states."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compass.engine.planning.feature_layers import get_feature_layers, get_state_layers
from compass.engine.planning.prefix_tree import PooledChunk
from compass.errors import Unavailable
from compass.runtime.linear_head import REGION_ROW_COUNT, LinearHead
from compass.versions.directory import HEADS_FILE
from compass.versions.head_files import read_tensors
from compass.versions.spec import Feature, Head
from compass.versions.version import Version


class QuestionOutput(NamedTuple):
    """The model's output for one question, before any head."""

    base_scores: Tensor
    """[options]: the untuned scores, with the version's temperature and similarities."""
    hidden_states: dict[int, Tensor]
    """By layer, [output nodes, 2, hidden_size]: the question's node, then any branches.

    A question that is long enough for a shortlist has no branches here.
    """

    def get_features(self, layer: int, feature: Feature) -> Tensor:
        """Return [1, hidden_size] for the question, or [options, hidden_size] for its branches."""
        if feature == "branches":
            return self.hidden_states[layer][1:, 0]
        return self.hidden_states[layer][:1, 0 if feature == "last" else 1]


def compute_state_features(chunks: Sequence[PooledChunk], layer: int, feature: Feature) -> Tensor:
    """Return the mean over `chunks`, [1, hidden_size], or [1, 2 * hidden_size] with the last."""
    last, mean = chunks[-1].hidden_states[layer]
    if len(chunks) > 1:
        sums = [chunk.hidden_states[layer][1] * len(chunk.positions) for chunk in chunks]
        mean = torch.stack(sums).sum(0) / sum(len(chunk.positions) for chunk in chunks)
    return (mean if feature == "state mean" else torch.cat([mean, last]))[None]


class LoadedHead(NamedTuple):
    spec: Head
    linear: LinearHead

    def score_question(self, output: QuestionOutput) -> Tensor:
        layer, feature = self.spec.layer, self.spec.feature
        features = output.get_features(layer, feature) if layer and feature else None
        return self.linear.compute_scores(output.base_scores, features)

    def score_state(self, chunks: Sequence[PooledChunk]) -> Tensor:
        assert self.spec.layer and self.spec.feature
        features = compute_state_features(chunks, self.spec.layer, self.spec.feature)
        return self.linear.compute_scores(None, features)


def load_heads(version: Version, layer_count: int, hidden_size: int) -> dict[str, LoadedHead]:
    """Return the heads of `version` by key, validated against the model's dimensions."""
    weights = {name: torch.from_numpy(tensor) for name, tensor in read_tensors(version).items()}
    heads = {}
    for key, spec in version.spec.heads.items():
        if spec.is_encoder_head:  # the `Pipeline` applies it
            continue
        weight, region = weights.get(key), None
        if spec.layer:
            _validate_head(spec, weight, layer_count, hidden_size)
        if spec.is_state_head and weight is not None:
            weight, region = weight[:-REGION_ROW_COUNT], weight[-REGION_ROW_COUNT:]
        bias = torch.tensor(spec.bias or 0.0)
        heads[key] = LoadedHead(spec, LinearHead(spec.scale, bias, weight, region))
    return heads


def _validate_head(head: Head, weight: Tensor | None, layer_count: int, hidden_size: int) -> None:
    layers = (get_state_layers if head.is_state_head else get_feature_layers)(layer_count)
    if head.layer not in layers:
        raise Unavailable(f"A head has layer={head.layer}; this model supports {layers}.")
    size = 2 * hidden_size if head.feature == "state mean and last" else hidden_size
    row_count = len(head.bias or ()) + (REGION_ROW_COUNT if head.is_state_head else 0)
    if (
        weight is None
        or weight.shape[1:] != (size,)
        or (head.bias and len(weight) != row_count)
        or not weight.isfinite().all()
    ):
        raise Unavailable(f"Invalid {HEADS_FILE}: expected a finite [{row_count}, {size}] matrix.")
