"""Splits a text into windows that fit an encoder, so that nothing is truncated."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from compass.errors import TooManyTokens

_FILL_FRACTION = 0.9  # a piece has more tokens on its own than inside the text
_MAX_WORD_CHARS = 30
_CHARS_PER_TOKEN = 8  # a text within this many characters per allowed token is tokenized whole
_ESTIMATE_CHARS = 50_000


class Window(NamedTuple):
    text: str
    token_ids: list[int]
    """Including the prompt and the special tokens."""


class WindowSplitter:
    """Stored heads were fitted on these windows, so the rule can never change."""

    def __init__(self, tokenizer: Tokenizer, prompt: str, window_tokens: int) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        added_tokens = tokenizer.get_added_tokens_decoder().values()
        names = [re.escape(t.content) for t in added_tokens if t.special and len(t.content) > 1]
        self._special_pattern = re.compile(f"(?=(?:{'|'.join(names) or '(?!)'}))(.)")
        self._prompt, self._window_tokens = prompt, window_tokens
        self._capacity = window_tokens - len(self._tokenizer.encode(prompt))

    def check_length(self, subject: str, text: str, max_tokens: int) -> None:
        """Reject a `text` that is far over `max_tokens`, without tokenizing all of it."""
        if len(text) <= _CHARS_PER_TOKEN * max_tokens:
            return
        token_count = 0
        for end in range(_ESTIMATE_CHARS, len(text), _ESTIMATE_CHARS):
            token_count += len(self._tokenizer.encode(text[end - _ESTIMATE_CHARS : end]))
            if token_count > 2 * max_tokens:
                estimate = token_count * len(text) // end
                raise TooManyTokens(
                    f"{subject} about {estimate} tokens; the limit is {max_tokens}."
                )

    def split_text(self, text: str) -> list[Window]:
        """Return one window if `text` fits, and otherwise windows of similar length."""
        # A space inside a user's "</s>" keeps it text, even where the vocabulary has that piece.
        return self._split_escaped(self._special_pattern.sub(r"\1 ", text))

    def _split_escaped(self, text: str) -> list[Window]:
        token_ids = self._tokenizer.encode(self._prompt + text).ids
        if len(token_ids) <= self._window_tokens or len(text) < 2:
            return [Window(text, token_ids)]
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        count = max(2, math.ceil(len(offsets) / (_FILL_FRACTION * self._capacity)))
        starts = (offsets[len(offsets) * index // count][0] for index in range(1, count))
        cuts = sorted({_find_word_start(text, start) for start in starts} - {0}) or [len(text) // 2]
        pieces = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        return [window for piece in pieces for window in self._split_escaped(piece)]


def _find_word_start(text: str, index: int) -> int:
    """Return `index` itself in a long word, or in a script that has no spaces."""
    space_index = text.rfind(" ", max(0, index - _MAX_WORD_CHARS), index + 1)
    return index if space_index < 0 else space_index


def split_batches(windows: Sequence[Window], max_tokens: int) -> Iterator[Sequence[Window]]:
    """Yield consecutive windows with at most `max_tokens` in all, or a single longer one."""
    start, token_count = 0, 0
    for index, window in enumerate(windows):
        if token_count and token_count + len(window.token_ids) > max_tokens:
            yield windows[start:index]
            start, token_count = index, 0
        token_count += len(window.token_ids)
    yield windows[start:]


def count_tokens(windows: Sequence[Window]) -> int:
    return sum(len(window.token_ids) for window in windows)


def pool_windows(embeddings: np.ndarray, groups: Sequence[Sequence[Window]]) -> np.ndarray:
    """Return [groups, size]: the mean of each group's rows by token count, at unit length."""
    if len(embeddings) == len(groups):
        return embeddings
    weights = np.array([[len(w.token_ids)] for group in groups for w in group], dtype=np.float32)
    sums = np.add.reduceat(embeddings * weights, np.cumsum([0, *map(len, groups[:-1])]))
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-12)
