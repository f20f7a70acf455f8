"""Decides which values of an array or an object are like items, and which depend on another."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from compass.runtime.paths.syntax import Key

_KEY_COUNTER = re.compile(r"[0-9a-f-]{8,}|\d+|(?<![A-Za-z])[A-Za-z]$|(?<=[a-z])[A-Z]$")
_ID_FIELDS = ("id", "key", "name")
_REFERENCE_FIELD = re.compile(r"parent|reply|depend|block|ref|_of$|_by$|_to$|_on$", re.IGNORECASE)
_SEQUENCE_NAME = re.compile(
    r"conversation|dialog|chat|thread|transcript|history|turns|utterances|sentences|lines|steps"
)
_SPEAKER_FIELDS = ("role", "speaker", "from", "author", "sender")
_SPEAKERS = {
    "user",
    "customer",
    "client",
    "caller",
    "human",
    "assistant",
    "agent",
    "support",
    "bot",
}
_CONTINUATION = re.compile(
    r"\W*(yes|yeah|no|nope|ok|okay|sure|fine|same|and|but|then|that|those|it|he|she|they)\b",
    re.IGNORECASE,
)
_MAX_ELLIPTICAL_WORDS = 4


class Collection:
    """An array or an object of a state. Its indexes are built once, for all of the questions."""

    def __init__(self, value: dict[str, Any] | list[Any], name: str, is_root: bool) -> None:
        self.items: dict[Any, Any] = value if isinstance(value, dict) else dict(enumerate(value))
        self.name, self._is_array, self._is_root = name, isinstance(value, list), is_root
        self._dependencies: dict[Key, set[Key]] = {}

    @cached_property
    def like_keys(self) -> frozenset[Key]:
        """The keys of the like items. Any other key is a field, which is never omitted."""
        groups = defaultdict(list)
        for key, item in self.items.items():
            if (kind := self._get_kind(key, item)) is not None:
                groups[kind].append(key)
        keys = max(groups.values(), key=len, default=[])
        # Two fields such as `sentence1` and `sentence2` are usually the sides of a comparison.
        is_whole = not self._is_root and len(keys) == len(self.items)
        is_numbered = is_whole and all(_KEY_COUNTER.search(str(key)) for key in keys)
        return frozenset(keys if len(keys) >= (2 if self._is_array or is_numbered else 3) else ())

    @cached_property
    def is_sequence(self) -> bool:
        """Whether an item may continue the one before it, as a turn of a dialogue does."""
        if not self._is_array:
            return False
        has_speakers = any(_get_speaker(item) in _SPEAKERS for item in self.items.values())
        return has_speakers or _SEQUENCE_NAME.search(self.name) is not None

    def find_keys(self, identifiers: Iterable[str]) -> set[Key]:
        """Return the items that have one of `identifiers`, in lower case, as key, id or name."""
        return {self._by_identifier[text] for text in identifiers if text in self._by_identifier}

    def get_dependencies(self, key: Key) -> set[Key]:
        """Return the items that the item at `key` refers to, or continues."""
        if key not in self._dependencies:
            item = self.items[key]
            keys = self.find_keys(_list_references(item)) if isinstance(item, dict) else set()
            index = key if self.is_sequence and isinstance(key, int) else 0
            if index and _continues_turn(item, self.items[index - 1]):
                keys.add(index - 1)
            self._dependencies[key] = keys
        return self._dependencies[key]

    @cached_property
    def _by_identifier(self) -> dict[str, Key]:
        keys: dict[str, Key] = {}
        for key, item in self.items.items():
            fields = item if isinstance(item, dict) else {}
            identifiers = [None if self._is_array else key, *map(fields.get, _ID_FIELDS)]
            keys |= {str(value).lower(): key for value in identifiers if type(value) in (str, int)}
        return keys

    def _get_kind(self, key: Key, item: Any) -> object:
        """Arrays of arrays are excluded, since the first row may be a header."""
        if isinstance(item, list) and self._is_array:
            return None
        item_type = float if type(item) is int else type(item)
        if isinstance(key, int):
            return None if _get_speaker(item) in ("system", "developer") else item_type
        if (pattern := _KEY_COUNTER.sub("#", key)) != key:
            return pattern, item_type
        return frozenset(item) if isinstance(item, dict) else None


def _get_speaker(item: Any) -> str | None:
    fields = item if isinstance(item, dict) else {}
    return next((v.lower() for v in map(fields.get, _SPEAKER_FIELDS) if isinstance(v, str)), None)


def _list_references(item: dict[str, Any]) -> list[str]:
    """A number equals some id by chance too often, so it counts only in a field like `parent`."""
    return [
        str(value).lower()
        for field, content in item.items()
        if field not in _ID_FIELDS
        for value in (content if isinstance(content, list) else [content])
        if isinstance(value, str) or (type(value) is int and _REFERENCE_FIELD.search(field))
    ]


def _continues_turn(item: Any, previous: Any) -> bool:
    """Return whether `item` answers a question in `previous`, or is as short as "Yes, please"."""
    text, speaker = _get_text(item), _get_speaker(item)
    if "?" in _get_text(previous) and (speaker is None or speaker != _get_speaker(previous)):
        return True
    word_count = len(text.split(maxsplit=_MAX_ELLIPTICAL_WORDS))
    return word_count <= _MAX_ELLIPTICAL_WORDS or _CONTINUATION.match(text) is not None


def _get_text(item: Any) -> str:
    fields = item if isinstance(item, dict) else {"text": item}
    texts = (v for k, v in fields.items() if isinstance(v, str) and k not in _SPEAKER_FIELDS)
    return max(texts, key=len, default="")
