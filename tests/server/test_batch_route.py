import httpx
import pytest
from jsonschema import Draft202012Validator

from compass import Compass
from compass.contract.wire.batch import BATCH_PATH
from compass.errors import TooManyTokens
from harness import tiny

TUNED = "compass-0.0.2"
TOO_LONG = "word " * 70_000


def test_each_result_is_the_states_single_response(server):
    states = ["Refund me!", {"body": "It is late."}, None, TOO_LONG, "Hello."]
    body = {"model": TUNED, "states": states, "questions": tiny.TICKET}
    assert httpx.post(server.url + BATCH_PATH, json=body).status_code == 401
    assert server.http.post(BATCH_PATH, json=body | {"model": "unknown"}).status_code == 400
    batch = server.http.post(BATCH_PATH, json=body).json()
    schema = server.http.get("/schema.json").json()
    Draft202012Validator(schema | {"$ref": "#/$defs/BatchResponse"}).validate(batch)
    assert BATCH_PATH in server.http.get("/openapi.json").json()["paths"]
    token_count = 0
    for state, result, metadata in zip(states, batch["results"], batch["x_metadata"], strict=True):
        single = server.post_request(state, tiny.TICKET, TUNED)
        assert metadata["status"] == single.status_code
        if not single.is_success:
            assert result == single.json()
            continue
        assert metadata["headers"]["x-compass-tuned"] == single.headers["x-compass-tuned"]
        assert (result["model"], result["usage"]) == (TUNED, single.json()["usage"])
        for name, answer in single.json()["answers"].items():
            field = "noul" if answer["type"] == "noul" else "probabilities"
            assert result["answers"][name][field] == pytest.approx(answer[field], abs=0.02)
        token_count += result["usage"]["input_tokens"]
    assert batch["total_usage"] == {"input_tokens": token_count, "output_tokens": 0}


def test_the_python_client_uses_the_route(server):
    client, paths = Compass(TUNED, url=server.url, key=server.key), []
    hooks = client._decider._connection._client.event_hooks
    hooks["request"].append(lambda request: paths.append(request.url.path))
    states = ["late " * count for count in range(1, 17)] + [TOO_LONG]
    *responses, error = client.decide_many(states, tiny.TICKET, keep_errors=True)
    assert isinstance(error, TooManyTokens)
    token_counts = [response.usage.input_tokens for response in responses]
    assert token_counts == sorted(set(token_counts))
    assert BATCH_PATH in paths
    assert len(paths) <= 4
