"""The input and the output of an encoder for one state. They need no torch."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

_OVERHEAD_CHARS = 10  # for the special tokens, so that empty states fill a group too


class EncoderRequest(NamedTuple):
    text: str
    options: dict[str, tuple[str, ...]]
    """By question id, the option texts to compare with `text`."""
    max_state_tokens: int
    max_option_tokens: int
    tenant: str = ""
    subjects: Mapping[str, str] = {}
    """By question id, the part of the state to compare with its options instead of `text`."""

    @property
    def char_count(self) -> int:
        groups = [self.text], set(self.subjects.values()), *self.options.values()
        return sum(len(text) for texts in groups for text in texts)


class EncoderResult(NamedTuple):
    embedding: np.ndarray
    """[size]"""
    similarities: dict[str, list[float]]
    """By question id, the cosine of the state with each option."""
    token_count: int
    """Of the state."""


def group_requests(
    requests: Iterable[EncoderRequest], max_chars: int
) -> Iterator[list[EncoderRequest]]:
    """Close each group once its texts reach `max_chars`."""
    group, char_count = [], 0
    for request in requests:
        group.append(request)
        char_count += len(request.text) + _OVERHEAD_CHARS
        if char_count >= max_chars:
            yield group
            group, char_count = [], 0
    if group:
        yield group
