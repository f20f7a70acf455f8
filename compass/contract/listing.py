"""The response body of `GET /v1/models`."""

from typing import Literal

from pydantic import BaseModel

from compass.contract.limits import Limits
from compass.contract.tuned import TunedQuestion


class EncoderInfo(BaseModel):
    checkpoint: str
    revision: str | None = None


class FallbackInfo(BaseModel):
    """The model to which a cascade escalates."""

    name: str
    url: str | None = None
    """Its server, without credentials. None if it runs where the cascade does."""
    error_budget: float


class ModelInfo(BaseModel):
    """A pinned version, or an alias of one."""

    name: str
    description: str = ""
    release_date: str = "1970-01-01"
    x_alias_of: str | None = None
    x_aliases: list[str] = []
    x_checkpoint: str | None = None
    x_revision: str | None = None
    x_status: Literal["ready", "on_demand", "loading", "failed"]
    x_reason: str | None = None
    x_replicas: int = 0
    x_limits: Limits
    x_device: str | None = None
    x_dtype: str | None = None
    x_engine: str | None = None
    x_runs_on: str | None = None
    """For a head-only version, the base version whose replicas serve it."""
    x_tuned: list[TunedQuestion] = []
    x_encoder: EncoderInfo | None = None
    x_fallback: FallbackInfo | None = None


class ModelList(BaseModel):
    models: list[ModelInfo]
