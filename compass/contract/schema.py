"""The JSON Schema and the OpenAPI description, generated from the pydantic models."""

from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from compass.contract.listing import ModelList
from compass.contract.request import LATEST, Content, Questions, Request, StrictModel
from compass.contract.response import Response, Usage
from compass.contract.wire.batch import BATCH_PATH
from compass.contract.wire.openai_types import Decision, DecisionError, DecisionRequest


class ErrorInfo(BaseModel):
    type: Literal["invalid_json", "invalid_request", "unknown_model", "model_error"]
    message: str


class Detail(BaseModel):
    error_type: str
    message: str


class Problem(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Error(BaseModel):
    """An error response, with Compass's `error` and TypeSafe's `detail`."""

    error: ErrorInfo
    detail: Detail | list[Problem]


class BatchRequest(StrictModel):
    """Several states, and the questions to answer about each."""

    model: str = LATEST
    states: list[Content] = Field(min_length=1, description="At most `max_batch_states`.")
    questions: Questions


class StateMetadata(BaseModel):
    """The status and the headers of a request for one state alone."""

    status: int
    headers: dict[str, str]


class BatchResponse(BaseModel):
    """`results` and `x_metadata` have one entry for each state, in order."""

    results: list[Response | Error]
    total_usage: Usage
    x_metadata: list[StateMetadata]


def build_json_schema() -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Compass",
        "$defs": _build_definitions("#/$defs/{model}"),
    }


def _build_definitions(ref_template: str) -> dict[str, Any]:
    bodies = (Request, Response, Error, ModelList, DecisionRequest, Decision, DecisionError)
    _, schema = models_json_schema(
        [(body, "validation") for body in (*bodies, BatchRequest, BatchResponse)],
        ref_template=ref_template,
    )
    return schema["$defs"]


def _describe_body(model: type[BaseModel], description: str) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _describe_post(
    summary: str, request: type[BaseModel], response: type[BaseModel], error: type[BaseModel]
) -> dict[str, Any]:
    operation = {
        "summary": summary,
        "requestBody": _describe_body(request, "Plain, gzip or zstd.") | {"required": True},
        "responses": {
            "200": _describe_body(response, "Every answer."),
            "4XX": _describe_body(error, "A rejected request."),
            "5XX": _describe_body(error, "A server error or overload."),
        },
    }
    return {"post": operation}


def build_openapi_document() -> dict[str, Any]:
    models = {
        "summary": "List the versions and aliases",
        "responses": {
            "200": _describe_body(ModelList, "All that are deployed."),
            "4XX": _describe_body(Error, "A rejected request."),
        },
    }
    paths = {
        "/v1/systemone": _describe_post(
            "Answer typed questions about a state", Request, Response, Error
        ),
        BATCH_PATH: _describe_post(
            "Answer the same questions about each of several states",
            BatchRequest,
            BatchResponse,
            Error,
        ),
        "/v1/decisions": _describe_post(
            "Answer questions about a state, in OpenAI's format",
            DecisionRequest,
            Decision,
            DecisionError,
        ),
        "/v1/models": {"get": models},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Compass", "version": version("compass")},
        "paths": paths,
        "security": [{"key": []}],
        "components": {
            "schemas": _build_definitions("#/components/schemas/{model}"),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
