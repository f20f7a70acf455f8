"""The request schema, its validation, and the canonical order of a question's options."""

import hashlib
import json
import re
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticKnownError

from compass.contract.problems import convert_validation_error
from compass.contract.surrogates import replace_surrogates

LATEST = "compass-latest"
MAX_QUESTIONS = 1000
MAX_OPTIONS = 255
MAX_LEVELS = 64
MEDIA_FIELDS = frozenset(
    {"assets", "attachments", "audio", "audios", "image", "images", "media", "video", "videos"}
)
"""The top-level fields in which clients send non-text input."""

# OpenRouter prefixes a name with its vendor, and an alias with a tilde: `~typesafe/jev-latest`.
_JEV_NAME = re.compile(r"(~?typesafe/)?jev-")
_GPT_NAME = re.compile(r"(~?openai/)?gpt-")

QuestionType = Literal["noul", "choice", "score"]
Content = str | dict[str, Any] | list[Any]


def format_content(content: Content | None, *, spaces: bool = True) -> str:
    """Return a string unchanged, or a structure as JSON with its key order preserved."""
    if content is None or isinstance(content, str):
        return content or ""
    return json.dumps(content, ensure_ascii=False, separators=None if spaces else (",", ":"))


def is_jev_model(model: object) -> bool:
    """Return whether `model` names Jev, the hosted TypeSafe model whose API Compass implements."""
    return isinstance(model, str) and _JEV_NAME.match(model) is not None


def is_hosted_model(model: str) -> bool:
    """Return whether `model` names a hosted model, which a server maps to its latest version."""
    return is_jev_model(model) or _GPT_NAME.match(model) is not None


def _parse_content(value: object) -> Content:
    if not isinstance(value, (str, dict, list)):
        raise ValueError("should be a string, an object or an array")
    return replace_surrogates(value)


def _parse_description(value: object) -> Content:
    """Keys are sorted, so that their order never changes an answer."""
    return _sort_keys(_parse_content(value))


def _sort_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sort_keys(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_sort_keys(item) for item in value]
    return value


def _check_question_count(questions: object) -> object:
    """Pydantic checks a dict's `max_length` only after validating every entry."""
    if isinstance(questions, dict) and len(questions) > MAX_QUESTIONS:
        counts = {"max_length": MAX_QUESTIONS, "actual_length": len(questions)}
        raise PydanticKnownError("too_long", {"field_type": "Dictionary", **counts})
    return questions


Text = Annotated[Content, PlainValidator(_parse_content, json_schema_input_type=Content)]
Description = Annotated[Content, PlainValidator(_parse_description, json_schema_input_type=Content)]
# A response echoes these exactly, so lone surrogates in them cannot be replaced. Any constraint on
# a string, even a trivial one, makes pydantic reject a lone surrogate.
QuestionId = Annotated[str, Field(min_length=1)]
OptionKey = Annotated[str, Field(min_length=0)]


class Option(NamedTuple):
    key: str
    description: Content | None


class StrictModel(BaseModel):
    """An immutable part of a request, which rejects unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class _Question(StrictModel):
    type: QuestionType
    instructions: Text | None = None

    @property
    def options(self) -> list[Option]:
        """The possible answers. Scores, probabilities and labels are all indexed in this order."""
        raise NotImplementedError

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the type, instructions and options, independent of the order of `criteria`."""
        content_json = json.dumps([self.type, self.instructions, self.options])
        return hashlib.sha256(content_json.encode()).hexdigest()[:32]


class NoulCriteria(StrictModel):
    """What counts as a yes, and what counts as a no."""

    true: Description | None = None
    false: Description | None = None


class Noul(_Question):
    """A question answered by yes or no. It needs instructions or a criterion."""

    type: Literal["noul"]
    criteria: NoulCriteria | None = None

    @property
    def options(self) -> list[Option]:
        criteria = self.criteria or NoulCriteria()
        return [Option("true", criteria.true), Option("false", criteria.false)]

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if self.instructions is None and all(option.description is None for option in self.options):
            raise ValueError("a noul needs instructions or a criterion")
        return self


class Choice(_Question):
    """One of several options, each a key with an optional description."""

    type: Literal["choice"]
    criteria: dict[OptionKey, Description | None] = Field(
        min_length=1, max_length=MAX_OPTIONS, fail_fast=True
    )

    @property
    def options(self) -> list[Option]:
        criteria = self.criteria
        return [Option(key, criteria[key]) for key in sorted(criteria)]


class Score(_Question):
    """A level on an ordered scale, lowest first."""

    type: Literal["score"]
    criteria: list[Description] = Field(min_length=1, max_length=MAX_LEVELS, fail_fast=True)

    @property
    def options(self) -> list[Option]:
        return [Option(str(index), level) for index, level in enumerate(self.criteria)]


Question = Annotated[Noul | Choice | Score, Field(discriminator="type")]
Questions = Annotated[
    dict[QuestionId, Question],
    Field(min_length=1, max_length=MAX_QUESTIONS),
    BeforeValidator(_check_question_count),
]


class Request(StrictModel):
    """One state, and the questions to answer about it."""

    model: str = LATEST
    state: Text
    questions: Questions

    @model_validator(mode="before")
    @classmethod
    def _reject_media(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("should be an object with a state and questions")
        if MEDIA_FIELDS.isdisjoint(data):
            return data
        for field, value in data.items():
            if field in MEDIA_FIELDS and value:
                raise ValueError(
                    f"audio, video and images are not supported, so `{field}` is rejected"
                )
        return {field: value for field, value in data.items() if field not in MEDIA_FIELDS}


def validate_request(data: object) -> Request:
    """Validate parsed JSON, or raise an `InvalidRequest` that names each invalid field."""
    try:
        return Request.model_validate(data)
    except ValidationError as error:
        raise convert_validation_error(error, _get_field_path) from None


def _get_field_path(loc: list[str | int]) -> list[str | int]:
    """Remove the union tag that pydantic inserts after a question's id."""
    if loc[:1] == ["questions"] and len(loc) > 2 and loc[2] != "[key]":
        return loc[:2] + loc[3:]
    return loc
