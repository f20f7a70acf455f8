"""Messages between the ingress and a replica. A replica returns errors as values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from compass.contract.limits import Limits
from compass.contract.request import Question, Request, format_content
from compass.encoders.messages import EncoderResult
from compass.errors import CompassError


class VersionId(NamedTuple):
    name: str
    digest: str


class RuntimeInfo(NamedTuple):
    device: str
    dtype: str
    engine: str


class ScoreRequest(NamedTuple):
    request: Request
    limits: Limits
    tenant: str
    max_wait_s: float
    shard: tuple[int, int] = (0, 1)
    """The shard's index, and the shard count."""
    head_only_id: VersionId | None = None
    """The version that should answer, if it is not the replica's own."""
    similarities: Mapping[str, Sequence[float]] = {}


class Timing(NamedTuple):
    queue_s: float
    model_s: float
    replica_id: str


class ShardResult(NamedTuple):
    scores: dict[str, list[float]]
    input_tokens: int
    timing: Timing


class EmbedResult(NamedTuple):
    results: list[EncoderResult | CompassError]
    timing: Timing


def count_chars(questions: Iterable[Question]) -> int:
    """Estimate the size of `questions` without a tokenizer."""
    return sum(
        len(format_content(question.instructions))
        + sum(len(key) + len(format_content(text)) for key, text in question.options)
        for question in questions
    )
