"""Reads and rewrites the tensors of a version's heads, in `heads.safetensors`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from compass.errors import Unavailable
from compass.versions.directory import HEADS_FILE
from compass.versions.spec import Head
from compass.versions.version import Version, parse_spec

type Tensors = dict[str, np.ndarray]


def read_tensors(version: Version) -> Tensors:
    """A head's weight is named by its key, and its gate's tensors by `KEY.NAME`."""
    try:
        return load(version.files[HEADS_FILE]) if HEADS_FILE in version.files else {}
    except SafetensorError as error:
        raise Unavailable(f"Invalid {HEADS_FILE}: {error}") from None


def select_tensors(tensors: Tensors, *keys: str) -> Tensors:
    """Return the tensors of the heads `keys`."""
    key_set = set(keys)
    return {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] in key_set}


def replace_heads(
    version: Version, heads: Mapping[str, Head], tensors: Tensors | None = None, **fields: Any
) -> Version:
    """Return `version` with `heads` and other `fields`. `tensors` defaults to the version's own."""
    tensors = select_tensors(read_tensors(version) if tensors is None else tensors, *heads)
    spec = parse_spec(version.spec.model_dump() | fields | {"heads": heads})
    if not (spec.similarity or any(h.has_gate or h.is_encoder_head for h in heads.values())):
        spec = spec.model_copy(update={"encoder": None})
    files = {name: content for name, content in version.files.items() if name != HEADS_FILE}
    if tensors:
        files[HEADS_FILE] = save({name: np.ascontiguousarray(t) for name, t in tensors.items()})
    return Version(spec, files)
