"""Compass answers typed questions about a state, with a probability for every answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compass.api.datasets import decide_dataset
    from compass.api.decide import Compass
    from compass.api.labelled import evaluate, tune
    from compass.api.results import Responses
    from compass.contract.limits import Limits
    from compass.contract.response import ChoiceAnswer, NoulAnswer, Response, ScoreAnswer
    from compass.errors import CompassError
    from compass.runtime.settings import Settings

__all__ = [
    "ChoiceAnswer",
    "Compass",
    "CompassError",
    "Limits",
    "NoulAnswer",
    "Response",
    "Responses",
    "ScoreAnswer",
    "Settings",
    "decide_dataset",
    "evaluate",
    "tune",
]

# Each name is imported from its module on first use, so that `compass --help` starts at once.
_EXPORTS = {
    "api.datasets": ["decide_dataset"],
    "api.decide": ["Compass"],
    "api.labelled": ["evaluate", "tune"],
    "api.results": ["Responses"],
    "contract.limits": ["Limits"],
    "contract.response": ["ChoiceAnswer", "NoulAnswer", "Response", "ScoreAnswer"],
    "errors": ["CompassError"],
    "runtime.settings": ["Settings"],
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"compass.{module}"), name)
    raise AttributeError(f"module 'compass' has no attribute {name!r}")
