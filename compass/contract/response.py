"""The response schema. Every field of an answer is derived from one probability distribution."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from compass.contract.request import Content, Question, Request, format_content
from compass.errors import ModelError

_MAX_ROUNDING_ERROR = 0.005  # of one probability given to two decimals
_MIN_SUM_TOLERANCE = 0.05

ANSWER_FLAG_HEADERS = {
    "clears_threshold": "x-compass-clears-threshold",
    "escalated": "x-compass-escalated",
}
"""By attribute of an answer, the header with the indices of the questions where it is true."""
FALLBACK_TOKENS_HEADER = "x-compass-fallback-tokens"

Probability = Annotated[float, Field(ge=0, le=1)]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, json_schema_extra={"additionalProperties": False})


class _Answer(_FrozenModel):
    """These fields are not in the wire schema. A server sends them as headers."""

    clears_threshold: SkipJsonSchema[bool] = Field(default=False, exclude=True, repr=False)
    """Whether the question has a threshold, the answer reaches it, and the state is familiar."""
    escalated: SkipJsonSchema[bool] = Field(default=False, exclude=True, repr=False)
    """Whether a cascade's fallback gave the answer."""


class NoulAnswer(_Answer):
    type: Literal["noul"]
    noul: Probability = Field(description="The probability of yes.")

    @property
    def verdict(self) -> bool:
        """True (yes) if `noul` is at least 0.5."""
        return self.noul >= 0.5

    @property
    def sureness(self) -> float:
        """The probability of the verdict. Thresholds are on this scale for every type of answer."""
        return max(self.noul, 1 - self.noul)


class ChoiceAnswer(_Answer):
    type: Literal["choice"]
    choice: str = Field(description="The most probable option; on a tie, the smallest key.")
    confidence: Probability
    probabilities: dict[str, Probability]

    @property
    def verdict(self) -> str:
        return self.choice

    @property
    def sureness(self) -> float:
        """The probability of the verdict."""
        return self.probabilities[self.choice]


class ScoreAnswer(_Answer):
    type: Literal["score"]
    score: float = Field(ge=0, description="The mean level, weighted by probability.")
    confidence: Probability
    legend: dict[str, Content] = Field(description="Strings, unless the request names jev-*.")
    probabilities: dict[str, Probability]

    @property
    def verdict(self) -> int:
        """The most probable level; on a tie, the lowest."""
        return max(sorted(map(int, self.probabilities)), key=lambda n: self.probabilities[str(n)])

    @property
    def sureness(self) -> float:
        """The probability of the verdict."""
        return max(self.probabilities.values())


Answer = Annotated[NoulAnswer | ChoiceAnswer | ScoreAnswer, Field(discriminator="type")]


class Usage(_FrozenModel):
    input_tokens: int = Field(ge=0, description="The state once, plus each question's own tokens.")
    output_tokens: int = Field(default=0, json_schema_extra={"const": 0})
    fallback_tokens: SkipJsonSchema[int] = Field(default=0, exclude=True, repr=False)
    """The part of `input_tokens` that a cascade's fallback read. A server sends it as a header."""


class Response(_FrozenModel):
    model: str = Field(description="The pinned version that answered.")
    answers: dict[str, Answer]
    usage: Usage


def compute_softmax(scores: Sequence[float]) -> list[float]:
    if not all(map(math.isfinite, scores)):
        raise ModelError("The model gave a non-finite score for this request.")
    max_score = max(scores)
    weights = [math.exp(score - max_score) for score in scores]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def compute_choice_confidence(probabilities: Sequence[float]) -> float:
    """Return the maximum probability, rescaled so that a uniform distribution gives 0."""
    n = len(probabilities)
    return 1.0 if n == 1 else max(0.0, (n * max(probabilities) - 1) / (n - 1))


def compute_score_confidence(probabilities: Sequence[float]) -> float:
    """Return 1 minus the mean absolute distance from the mode, relative to a uniform one's."""
    n = len(probabilities)
    if n == 1:
        return 1.0
    mode = probabilities.index(max(probabilities))
    deviation = math.fsum(p * abs(level - mode) for level, p in enumerate(probabilities))
    uniform_deviation = (n * n // 4) / n  # the mean distance of n levels from the middle one
    return max(0.0, 1 - deviation / uniform_deviation)


def build_answer(question: Question, probabilities: Sequence[float]) -> Answer:
    """Build the answer from `probabilities`, which are in the order of `question.options`."""
    if question.type == "noul":
        return NoulAnswer(type="noul", noul=probabilities[0])
    options = question.options
    by_option = {option.key: p for option, p in zip(options, probabilities, strict=True)}
    if question.type == "choice":
        return ChoiceAnswer(
            type="choice",
            choice=max(by_option, key=by_option.__getitem__),
            confidence=compute_choice_confidence(probabilities),
            probabilities={key: by_option[key] for key in question.criteria},
        )
    return ScoreAnswer(
        type="score",
        score=math.fsum(level * p for level, p in enumerate(probabilities)),
        confidence=compute_score_confidence(probabilities),
        legend={key: format_content(level) for key, level in options},
        probabilities=by_option,
    )


def get_distribution(question: Question, answer: Answer) -> list[float]:
    """Invert `build_answer`: return the probabilities in the order of `question.options`."""
    if answer.type == "noul":
        return [answer.noul, 1 - answer.noul]
    return [answer.probabilities[option.key] for option in question.options]


def check_probability_sum(question_id: str, probabilities: Sequence[float]) -> None:
    """Allow for rounding, which can lower any probability but raise only a nonzero one."""
    total = math.fsum(probabilities)
    rounded_count = len(probabilities) if total < 1 else sum(p > 0 for p in probabilities)
    tolerance = max(_MIN_SUM_TOLERANCE, _MAX_ROUNDING_ERROR * rounded_count)
    if not (total > 0 and abs(total - 1) <= tolerance):
        raise ModelError(f"The probabilities for {question_id!r} sum to {total:.3g}, not 1.")


def format_flag_headers(answers: Mapping[str, Answer]) -> dict[str, str]:
    """`answers` is in the order of the request's questions."""
    return {
        header: indices
        for flag, header in ANSWER_FLAG_HEADERS.items()
        if (indices := ",".join(str(i) for i, a in enumerate(answers.values()) if getattr(a, flag)))
    }


def apply_flag_headers(
    answers: dict[str, Answer], question_ids: Iterable[str], headers: Mapping[str, str]
) -> None:
    """Invert `format_flag_headers`, by replacing entries of `answers`."""
    names = {str(index): name for index, name in enumerate(question_ids)}
    for flag, header in ANSWER_FLAG_HEADERS.items():
        for name in filter(None, map(names.get, headers.get(header, "").split(","))):
            answers[name] = answers[name].model_copy(update={flag: True})


def build_response(
    request: Request, model: str, scores: Mapping[str, Sequence[float]], input_tokens: int
) -> Response:
    """Build the response from calibrated `scores` by question id. A missing id is an error."""
    if missing := request.questions.keys() - scores.keys():
        raise ModelError(f"The model left {len(missing)} of the questions unanswered.")
    answers = {
        name: build_answer(question, compute_softmax(scores[name]))
        for name, question in request.questions.items()
    }
    return Response(model=model, answers=answers, usage=Usage(input_tokens=input_tokens))
