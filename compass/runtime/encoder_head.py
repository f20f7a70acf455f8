"""A linear head and an out-of-distribution gate on a state's embedding. They need no torch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from compass.errors import Unavailable
from compass.versions.directory import HEADS_FILE

# At 1.5 times the gate's radius, where unrelated text tends to lie, a fifth of each score remains.
# Stored heads were calibrated with this exponent, so it can never change.
_DECAY_EXPONENT = 4


class Gate(NamedTuple):
    """A state is in distribution if, after whitening, its direction is near some option's mean."""

    whitening: np.ndarray
    """[size, size]"""
    centroids: np.ndarray
    """[options, size]: whitened, at a length of 1."""
    radius: np.ndarray
    """[1]"""

    def compute_distances(self, embeddings: np.ndarray) -> np.ndarray:
        """Return [rows], in radii: a row is in distribution if its distance is at most 1."""
        whitened = embeddings @ self.whitening
        norms = np.linalg.norm(whitened, axis=1).clip(min=1e-12)
        cosines = (whitened @ self.centroids.T).max(1) / norms
        return np.sqrt((1 - cosines).clip(min=0)) / self.radius

    def to_tensors(self, key: str) -> dict[str, np.ndarray]:
        """Return the entries of `heads.safetensors` for the head `key`."""
        return {f"{key}.{name}": np.ascontiguousarray(t) for name, t in self._asdict().items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray], key: str) -> Gate:
        return cls(*(get_tensor(tensors, f"{key}.{name}") for name in cls._fields))


class EncoderHead(NamedTuple):
    weight: np.ndarray
    """[options, size]"""
    bias: np.ndarray
    """[options]"""

    def compute_scores(self, embeddings: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Return [rows, options]."""
        return apply_decay(embeddings @ self.weight.T + self.bias, distances)

    def apply_temperature(self, temperature: float) -> EncoderHead:
        return EncoderHead(self.weight / temperature, self.bias / temperature)


def apply_decay(scores: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Outside the gate, scores decay toward zero. That never changes the argmax."""
    return scores * distances.clip(min=1)[:, None] ** -_DECAY_EXPONENT


def get_tensor(tensors: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    if name not in tensors or not np.isfinite(tensors[name]).all():
        raise Unavailable(f"Invalid {HEADS_FILE}: expected a finite tensor {name!r}.")
    return tensors[name]
