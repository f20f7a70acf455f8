"""Sends each question of a request to where it is answered, and merges the answers."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from compass.contract.response import FALLBACK_TOKENS_HEADER, Response, format_flag_headers
from compass.contract.tuned import compute_slot_key
from compass.errors import CompassError, DeadlineExceeded, Unavailable
from compass.runtime.pipeline import RequestPlan
from deployments.ingress.sharding import plan_shards
from deployments.ingress.upstream import ask_upstream
from deployments.messages import ScoreRequest, ShardResult, Timing
from deployments.registry.calls import MAX_ATTEMPTS, ReplicaLost, wait_for_calls
from deployments.registry.model_registry import ModelRegistry
from deployments.registry.status import DeployedVersion


class DecisionResult(NamedTuple):
    """Questions are identified by index, so that no header contains a caller's text."""

    response: Response
    timings: list[Timing]
    """Of each call to a replica."""
    tuned_indices: list[int]
    near_match_indices: list[int]
    """The questions with a tuned one's id and type that have no head."""

    @classmethod
    def from_plan(cls, plan: RequestPlan, timings: list[Timing]) -> DecisionResult:
        result = cls(plan.build_response(), timings, [], [])
        if (slot_keys := plan.pipeline.slot_keys) or plan.heads:
            for index, (name, question) in enumerate(plan.request.questions.items()):
                if name not in plan.heads:
                    if compute_slot_key(name, question) in slot_keys:
                        result.near_match_indices.append(index)
                elif not result.response.answers[name].escalated:
                    result.tuned_indices.append(index)
        return result

    @property
    def headers(self) -> dict[str, str]:
        headers = format_flag_headers(self.response.answers)
        if fallback_tokens := self.response.usage.fallback_tokens:
            headers[FALLBACK_TOKENS_HEADER] = str(fallback_tokens)
        if self.timings:
            queue_s, model_s, _ = max(self.timings, key=lambda t: t.queue_s + t.model_s)
            timing = f"queue;dur={1000 * queue_s:.1f}, model;dur={1000 * model_s:.1f}"
            headers["server-timing"] = timing
            headers["x-compass-replicas"] = ", ".join(t.replica_id for t in self.timings)
        if self.tuned_indices:
            headers["x-compass-tuned"] = ",".join(map(str, self.tuned_indices))
        if self.near_match_indices:
            headers["x-compass-near-match"] = ",".join(map(str, self.near_match_indices))
        return headers


async def dispatch_request(registry: ModelRegistry, message: ScoreRequest) -> DecisionResult:
    """Serve does not retry a dead replica's calls, and a client can disable Serve's timeout."""
    model, deadline_s = message.request.model, message.limits.deadline_s
    try:
        async with asyncio.timeout(deadline_s):
            for attempt in range(MAX_ATTEMPTS):
                if attempt > 1:  # the whole deployment may have been deleted
                    await registry.refreshed.wait()
                version = await registry.wait_until_ready(model)
                with suppress(ReplicaLost):
                    return await _run_stages(registry, version, message)
            raise Unavailable(f"{version.name} lost a replica in {MAX_ATTEMPTS} attempts.")
    except TimeoutError:
        if (current := registry.get_version(model)) and current.status != "ready":
            raise registry.build_unavailable_error(current) from None
        raise DeadlineExceeded(f"No answer within deadline_s={deadline_s:g}.") from None


async def run_encoder_stage(
    registry: ModelRegistry, encoder_key: str, plan: RequestPlan, message: ScoreRequest
) -> list[Timing]:
    if (request := plan.get_encoder_request(message.limits, message.tenant)) is None:
        return []
    result, timing = await registry.encoders.embed_request(encoder_key, request, message.max_wait_s)
    plan.record_embedding(result)
    return [timing]


async def ask_model(
    registry: ModelRegistry, name: str, url: str | None, message: ScoreRequest
) -> DecisionResult:
    """Answer with the version `name`, on this server or at `url`."""
    if url:
        return DecisionResult(await ask_upstream(url, name, message.request), [], [], [])
    request = message.request.model_copy(update={"model": name})
    return await dispatch_request(registry, message._replace(request=request))


async def _run_stages(
    registry: ModelRegistry, version: DeployedVersion, message: ScoreRequest
) -> DecisionResult:
    plan = RequestPlan(await registry.pipelines.get_pipeline(version), message.request)
    metadata, timings = version.metadata, []
    if plan.get_length_check():
        check = message._replace(head_only_id=version.head_only_id)
        call = registry.call_replica(version, "check_state_length", check)
        await wait_for_calls([call], registry.get_loss_future(version))
    if metadata and metadata.encoder_key:
        timings += await run_encoder_stage(registry, metadata.encoder_key, plan, message)
    if request := plan.get_model_request():
        model_message = message._replace(request=request, similarities=plan.similarities)
        try:
            shards = await _score_shards(registry, version, model_message)
        except CompassError as error:
            if not plan.can_escalate(error):
                raise
        else:
            scores = {name: row for shard in shards for name, row in shard.scores.items()}
            plan.record_scores(scores, shards[0].input_tokens)
            timings += [shard.timing for shard in shards]
    if metadata and (fallback := metadata.fallback) and (request := plan.get_fallback_request()):
        fallback_message = message._replace(request=request)
        result = await ask_model(registry, fallback.name, fallback.url, fallback_message)
        plan.record_fallback(result.response)
        timings += result.timings
    return DecisionResult.from_plan(plan, timings)


async def _score_shards(
    registry: ModelRegistry, version: DeployedVersion, message: ScoreRequest
) -> list[ShardResult]:
    state_head_keys = version.metadata.state_head_keys if version.metadata else ()
    sessions = plan_shards(message.request, message.tenant, version.replica_count, state_head_keys)
    calls = []
    for index, session_id in enumerate(sessions):
        shard = message._replace(shard=(index, len(sessions)), head_only_id=version.head_only_id)
        calls.append(registry.call_replica(version, "score_shard", shard, session_id=session_id))
    return await wait_for_calls(calls, registry.get_loss_future(version))
