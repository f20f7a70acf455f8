"""The size and time limits of one request."""

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_body_bytes: PositiveInt = 32 * 2**20
    """Applies both before and after decompression."""
    max_nesting: int = Field(default=68, ge=4, le=200)
    """The depth of the entire body. A description is at depth 4, so it may nest 64 more levels."""
    max_prompt_tokens: PositiveInt = 32_768
    """The state plus one question. A version's context length may lower it."""
    max_request_tokens: PositiveInt = 65_536
    """The state once, plus every question."""
    max_batch_states: PositiveInt = 256
    """The states in one batch request. The token limits apply to each separately."""
    deadline_s: PositiveFloat = 120.0
