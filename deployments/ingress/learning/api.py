"""The feedback request's schema, and the learned versions in `GET /v1/models`."""

from pydantic import Field, StrictBool, StrictInt, StrictStr, ValidationError

from compass.contract.body import load_json
from compass.contract.limits import Limits
from compass.contract.listing import EncoderInfo, FallbackInfo, ModelInfo
from compass.contract.problems import convert_validation_error
from compass.contract.request import MAX_QUESTIONS, QuestionId, StrictModel
from deployments.ingress.learning.client import LearnerClient


class Feedback(StrictModel):
    request_id: str = Field(min_length=1, max_length=200)
    """A response's `x-typesafe-request-id`."""
    index: int = Field(default=0, ge=0, lt=2**31, strict=True)
    """The position of the state in a batch request."""
    labels: dict[QuestionId, StrictBool | StrictInt | StrictStr] = Field(
        min_length=1, max_length=MAX_QUESTIONS
    )


def parse_feedback(body: bytes, limits: Limits) -> Feedback:
    try:
        return Feedback.model_validate(load_json(body, limits))
    except ValidationError as error:
        raise convert_validation_error(error, lambda loc: loc[:2]) from None


def list_learned_models(client: LearnerClient, tenant: str, limits: Limits) -> list[ModelInfo]:
    """Return `tenant`'s versions, newest first. An `on_demand` one has only its name."""
    models = []
    for name, owner in reversed(client.routes.version_tenants.items()):
        if owner == tenant:
            models.append(info := ModelInfo(name=name, x_status="on_demand", x_limits=limits))
            if (pipeline := client.get_cached_pipeline(name)) and (version := pipeline.version):
                info.x_status, info.x_tuned = "ready", version.tuned
                spec = version.spec
                info.description, info.release_date = spec.description, str(spec.release_date)
                info.x_encoder = EncoderInfo.model_validate(spec.encoder, from_attributes=True)
                info.x_fallback = FallbackInfo.model_validate(spec.fallback, from_attributes=True)
    return models
