"""Splits a JSON array or object into its items without parsing them."""

from itertools import pairwise

import numpy as np

_BLOCK_BYTES = 2**18  # bounds the temporary arrays, whatever the size of the text
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1


def split_items(text: bytes, brackets: bytes, max_count: int) -> list[bytes] | None:
    """Return the text of each element if `brackets` is `[]`, or of each member if it is `{}`.

    Return None if `text` is not such a container, is empty, is unbalanced or has a blank item.
    If it has over `max_count` items, return only the first `max_count` + 1.
    """
    text = text.strip(b" \t\r\n")
    if text[:1] + text[-1:] != brackets:
        return None
    unescaped = text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
    codes = np.frombuffer(unescaped, np.uint8)[1:-1]
    offsets, depth, starts_in_string = [0], 0, False
    for start in range(0, len(codes), _BLOCK_BYTES):
        block = codes[start : start + _BLOCK_BYTES]
        in_string = np.logical_xor.accumulate(block == ord('"')) ^ starts_in_string
        depths = depth + (_DEPTH_CHANGES[block] * ~in_string).cumsum(dtype=np.int32)
        if depths.min() < 0:
            return None
        commas = np.flatnonzero((block == ord(",")) & ~in_string & (depths == 0))
        offsets += (1 + start + commas[: max_count + 2 - len(offsets)]).tolist()
        if len(offsets) > max_count + 1:
            break
        depth, starts_in_string = int(depths[-1]), bool(in_string[-1])
    else:
        if depth or starts_in_string:
            return None
        offsets.append(len(text) - 1)
    items = [text[start + 1 : end] for start, end in pairwise(offsets)]
    return None if any(not item or item.isspace() for item in items) else items
