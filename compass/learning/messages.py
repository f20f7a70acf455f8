"""What a server reports to the learner, and the routes that it gets back."""

from typing import NamedTuple

import numpy as np

from compass.contract.request import Content, Question


class Teacher(NamedTuple):
    name: str
    url: str | None
    revision: str
    """A local version's digest, or the model that a server's responses name."""


class ObservedQuestion(NamedTuple):
    name: str
    """Its id in the request."""
    key: str
    """Its wording key."""
    question: Question
    is_audit: bool
    is_sampled: bool
    """True for an audit and for a probe."""
    head_verdict: int | None
    """Set if the caller got a head's answer."""
    teacher_probabilities: list[float] | None


class Observation(NamedTuple):
    """One answered request. It is reported again when the teacher has answered its samples."""

    request_id: str
    state_index: int
    """The position of the state in a batch request."""
    tenant: str
    key_name: str
    created_at: float
    state: Content
    embedding: np.ndarray | None
    teacher: Teacher | None
    """None if the teacher was not asked."""
    questions: list[ObservedQuestion]


class SampleRates(NamedTuple):
    """A request with a uniform draw below a rate is in that sample."""

    audit_rate: float
    sample_rate: float


class Routes(NamedTuple):
    teacher: Teacher | None
    """The teacher against which `current_versions` are certified."""
    current_versions: dict[str, str]
    """By tenant, the version that answers its requests to the alias."""
    version_tenants: dict[str, str]
    """By name, the tenant of every stored version."""
    rates: dict[tuple[str, str], SampleRates | None]
    """By tenant and wording key. None for a paused question."""
    new_question_rates: SampleRates | None
    """For a question that has just recurred. None if there is no capacity for it."""
