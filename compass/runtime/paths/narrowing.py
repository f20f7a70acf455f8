"""Selects the items of a state that each question needs, and builds the state with only those."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from compass.contract.request import Content, Question, format_content
from compass.runtime.paths.collection import Collection
from compass.runtime.paths.cues import ParsedQuestion
from compass.runtime.paths.syntax import Key, StatePath

type Selection = tuple[tuple[StatePath, frozenset[Key]], ...]
"""The path of each collection that is narrowed, outermost first, and the like items it keeps."""


class StateNarrower:
    """A selection depends only on the state and one question, never on the other questions."""

    def __init__(self, state: Content) -> None:
        self._state = state
        self._collections: dict[StatePath, Collection] = {}

    def select_items(self, questions: Mapping[str, Question]) -> dict[str, Selection]:
        """Return a selection for each question that does not need the whole state."""
        parsed = self._parse_questions(questions)
        selections = {name: self._select_for_question(q) for name, q in parsed.items()}
        return {name: selection for name, selection in selections.items() if selection}

    def build_state(self, selection: Selection) -> Content:
        """An array becomes an object with its indices as keys, so the question's paths still hold.

        A narrowed value is moved after its sibling fields, so that narrowed states share a prefix.
        """
        kept_keys = dict(selection)
        ancestors = {path[:depth] for path in kept_keys for depth in range(len(path) + 1)}

        def build_value(path: StatePath, value: Any) -> Any:
            if path not in ancestors:
                return value
            collection, kept = self._get_collection(path), kept_keys.get(path)
            if kept is not None:
                fields = [key for key in collection.items if key not in collection.like_keys]
                keys = fields + [key for key in collection.items if key in kept]
            elif isinstance(value, list):
                return [build_value((*path, index), item) for index, item in enumerate(value)]
            else:
                keys = sorted(value, key=lambda key: (*path, key) in ancestors)
            return {str(key): build_value((*path, key), value[key]) for key in keys}

        narrowed_state: Content = build_value((), self._state)
        return narrowed_state

    def format_subjects(self, questions: Mapping[str, Question]) -> dict[str, str]:
        """Return, for each narrowed question, the first item that it names, as text.

        A choice's options are compared with that, since the other items would distort similarities.
        """
        subjects, texts = {}, {}
        for name, parsed in self._parse_questions(questions).items():
            if kept_keys := dict(self._select_for_question(parsed)):
                item_path = next(
                    path[: depth + 1]
                    for path in parsed.paths
                    for depth in reversed(range(len(path)))
                    if path[depth] in kept_keys.get(path[:depth], ())
                )
                if item_path not in texts:
                    texts[item_path] = format_content(self._get_value(item_path))
                subjects[name] = texts[item_path]
        return subjects

    def _parse_questions(self, questions: Mapping[str, Question]) -> dict[str, ParsedQuestion]:
        if isinstance(self._state, str):
            return {}
        return {
            name: parsed
            for name, question in questions.items()
            if (parsed := ParsedQuestion.from_question(question, self._state))
        }

    def _select_for_question(self, parsed: ParsedQuestion) -> Selection:
        whole_paths = set(parsed.paths)
        named_keys: dict[StatePath, set[Key]] = {}
        for path in parsed.paths:
            for depth, key in enumerate(path):
                if path[:depth] in whole_paths:
                    break
                named_keys.setdefault(path[:depth], set()).add(key)
        return tuple(
            (path, kept)
            for path in sorted(named_keys, key=lambda path: (len(path), repr(path)))
            if (kept := self._select_keys(path, named_keys[path], parsed))
        )

    def _select_keys(
        self, path: StatePath, named_keys: set[Key], question: ParsedQuestion
    ) -> frozenset[Key]:
        """Return the like items to keep at `path`, or an empty set to keep all of them."""
        collection = self._get_collection(path)
        if not (keys := named_keys & collection.like_keys):
            return frozenset()
        # A bare number is high or low only beside the others, unless the question has a bound.
        is_numeric = type(collection.items[next(iter(keys))]) in (int, float)
        if is_numeric and len(question.paths) == 1 and not question.has_number:
            return frozenset()
        is_dialogue = collection.is_sequence or collection.name == "messages"
        names_field = self._names_field(path, question.words)
        if question.refers_to_other_items(collection.name, is_dialogue, names_field):
            return frozenset()
        mentioned = collection.find_keys(w for w in question.words if w[1:] and not w.isdigit())
        kept = keys.union(mentioned, *map(collection.get_dependencies, keys)) & collection.like_keys
        return frozenset(kept if len(kept) < len(collection.like_keys) else ())

    def _names_field(self, path: StatePath, words: set[str]) -> bool:
        """Return whether one of `words` is the key of a field beside the collection at `path`."""
        return any(
            word in self._get_collection(path[:depth]).items and word != key
            for depth, key in enumerate(path)
            for word in words
        )

    def _get_collection(self, path: StatePath) -> Collection:
        if path not in self._collections:
            name = str(path[-1]).lower() if path else ""
            self._collections[path] = Collection(self._get_value(path), name, is_root=not path)
        return self._collections[path]

    def _get_value(self, path: StatePath) -> Any:
        value: Any = self._state
        return reduce(getitem, path, value)
