"""Finds the backticked dot-and-index paths in a text, such as `ticket.messages[0].text`."""

import re
from typing import Any

from compass.contract.request import Content

type Key = str | int
type StatePath = tuple[Key, ...]

PLACEHOLDER = "\ue003"
"""A private-use character that stands for a path."""

_BACKTICKED = re.compile(r"`([^`\n]{1,200})`")
# In structured instructions, which are searched as JSON, a quote follows a backslash.
_STEP = re.compile(r"""\.?(?:\[\\?["']([^\]]*?)\\?["']\]|\[(\d+)\]|([^.\[\]]+))""")
_ROOT_PREFIX = re.compile(r"(\$|state)(?=[.\[]|$)")
_MAX_DEPTH = 8


def extract_paths(text: str, state: Content) -> tuple[list[StatePath], str]:
    """Return the paths in `text` that exist in `state`, and `text` with a placeholder for each."""
    paths = []

    def replace_path(match: re.Match[str]) -> str:
        path = _resolve_path(match[1].strip(), state)
        if not path and (prefix := _ROOT_PREFIX.match(match[1])):
            path = _resolve_path(match[1][prefix.end() :], state)
        elif not path:
            return match[0]
        paths.append(path)
        return PLACEHOLDER

    return paths, _BACKTICKED.sub(replace_path, text)


def _resolve_path(text: str, value: Any) -> StatePath:
    """Return the steps that exist. So `rows[*].text` and `rows[99]` both name all of `rows`."""
    if isinstance(value, dict) and text in value:
        return (text,)
    path: list[Key] = []
    offset = 0
    while len(path) < _MAX_DEPTH and (step := _STEP.match(text, offset)):
        key: Key = (name := step[1] or step[2] or step[3] or "")
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            key = int(name)
        elif not (isinstance(value, dict) and name in value):
            break
        path.append(key)
        value, offset = value[key], step.end()
    return tuple(path)
