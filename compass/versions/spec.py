"""The schema of `version.json`, which specifies everything that a version pins."""

import re
from collections.abc import Iterable
from datetime import date
from operator import not_
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from compass.contract.request import Question, QuestionType
from compass.contract.tuned import Measured, TunedQuestion, compute_outline_key, compute_slot_key

FORMAT_VERSION = 3
DEFAULT_ERROR_BUDGET = 0.02
NAME_PATTERN = r"^compass-\d+\.\d+\.\d+$"
LEARNED_PREFIX = "compass-9."
"""The names of the versions that a server learns from its traffic start with it."""
USER_NAME_PATTERN = r"^compass-(\d+\.\d+\.[1-9]\d*|1\.3\.0|[1-9]\d+\.\d+\.0)$"
"""The names that are reserved for users. The catalogue uses neither these nor learned names."""
BARE_NAME = "compass-0.0.0"
"""The version name of a checkpoint that is loaded without a spec."""
FormatName = Literal["chat", "verify", "h2o", "h2o-0.1", "onejev", "decision"]
Feature = Literal["last", "mean", "branches", "state mean", "state mean and last", "embedding"]
STATE_FEATURES: tuple[Feature, ...] = ("state mean", "state mean and last")
_FEATURE_NAMES = {
    "last": "the question's last token",
    "mean": "the question's mean",
    "branches": "the options' branches",
    "state mean": "the state's mean",
    "state mean and last": "the state's mean and last token",
}


def sort_newest_first(names: Iterable[str]) -> list[str]:
    """Sort version names by their numbers, so that 1.10.0 is newer than 1.2.0."""
    return sorted(names, key=lambda name: [*map(int, re.findall(r"\d+", name))], reverse=True)


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Source(_Spec):
    checkpoint: str
    """A model hub id, or a directory."""
    revision: str | None = None
    """The commit hash that pins a hub id."""
    digest: str | None = None
    """The digest that pins a directory."""


class Head(_Spec):
    """The tuned parameters of one question: `scale * scores + bias + weight @ features`.

    A state head's features depend only on the state. Its question is never tokenized, so it has
    no scores to scale. The same holds for an encoder head, which needs no language model.
    """

    scale: float = 1.0
    bias: list[float] | None = None
    layer: PositiveInt | None = None
    """Features are extracted after this many layers. `weight` is in `heads.safetensors`."""
    feature: Feature | None = None
    id: str | None = None
    question: Question | None = None
    """The question as it was fitted. Format 1 stored only its fingerprint."""
    measured: Measured | None = None
    # An unset field of format 3 is not serialized, so that earlier versions keep their digests.
    has_gate: bool = Field(default=False, exclude_if=not_)
    """Whether a state must be in distribution, by its embedding, to clear the threshold."""

    @property
    def is_encoder_head(self) -> bool:
        return self.feature == "embedding"

    @property
    def is_state_head(self) -> bool:
        return self.feature in STATE_FEATURES

    @property
    def method(self) -> str:
        if self.is_encoder_head:
            return "a linear head on the sentence encoder"
        if self.feature:
            return f"a linear head on {_FEATURE_NAMES[self.feature]} at layer {self.layer}"
        if self.bias:
            return "a bias per option"
        return "no change" if self.scale == 1 else "a temperature"

    def to_tuned_question(self, key: str) -> TunedQuestion:
        fields: dict[str, Any] = self.model_dump(include={"id", "has_gate"})
        fields["question"] = self.question
        if self.id and self.question:
            fields["outline"] = compute_outline_key(self.id, self.question)
            fields["slot"] = compute_slot_key(self.id, self.question)
        return TunedQuestion(key=key, method=self.method, measured=self.measured, **fields)


class Similarity(_Spec):
    """How an untuned choice uses the encoder's cosine between the state and each option."""

    weight: PositiveFloat
    """An option's score gains `weight * log(option_count / 2) * cosine`."""
    shortlist_size: PositiveInt
    """The minimum number of options in a shortlist, besides catch-all options."""
    shortlist_margin: float = Field(default=0.0, ge=0)
    """A shortlist also has every option whose cosine is within this of the highest."""
    max_full_options: PositiveInt = 1
    """A choice with at most this many options has no shortlist."""
    shortlist_temperature: PositiveFloat = 1.0
    """With more options, this also divides the language model's scores."""


class Fallback(_Spec):
    """The model to which a cascade escalates. It has either a `url` or a `version`."""

    name: str
    url: str | None = None
    """A server, without credentials. It is called only if the operator names it too."""
    version: "VersionSpec | None" = None  # noqa: UP037
    """A local version, whose files are in the cascade's `fallback/`."""
    error_budget: float = Field(gt=0, lt=1)


class VersionSpec(Source):
    format_version: Literal[3] = 3
    name: str = Field(pattern=NAME_PATTERN)
    format: FormatName = "chat"
    description: str = ""
    release_date: date = date(1970, 1, 1)
    base_checkpoint: Source | None = None
    """The base model, if `checkpoint` is adapter-only."""
    adapter: Source | Literal["adapter"] | None = None
    """A PEFT adapter to merge at load time: external, or the version directory's `adapter/`."""
    temperatures: dict[QuestionType, PositiveFloat] = {}
    """Overrides the temperatures in the checkpoint's config files."""
    heads: dict[str, Head] = {}
    """Keyed by `compute_wording_key`, or by `fingerprint` for a head without a `question`."""
    encoder: Source | None = None
    """The sentence encoder of encoder heads, gates and `similarity`."""
    similarity: Similarity | None = None
    narrows_paths: bool = False
    """Whether a question with a backticked path is read without the state's other like items."""
    fallback: Fallback | None = None
    context_tokens: PositiveInt | None = None
    """An optional limit below the checkpoint's context length."""
    gpu_memory_gb: PositiveFloat | None = None
    """The GPU memory that a replica requires. If unset, a replica reserves an entire GPU."""
    min_obvious_share: float = Field(default=0.0, ge=0, le=1)
    """The minimum fraction of the startup sanity checks that must be answered correctly."""
    provenance: dict[str, Any] = {}
    """The command, the base version and the data digest that produced this version."""
