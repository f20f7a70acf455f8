"""Answers requests to the alias with a tenant's learned heads or the teacher, and records them."""

import asyncio
import contextvars
import random
import time
from contextlib import suppress

from compass.contract.request import LATEST, format_content
from compass.errors import (
    CompassError,
    DeadlineExceeded,
    ModelError,
    Unavailable,
    UsageError,
)
from compass.learning.messages import Observation, Teacher
from compass.runtime.pipeline import Pipeline, RequestPlan
from compass.versions.spec import LEARNED_PREFIX
from deployments.ingress.app import RequestContext
from deployments.ingress.dispatch import (
    DecisionResult,
    ask_model,
    dispatch_request,
    run_encoder_stage,
)
from deployments.ingress.learning.client import LearnerClient
from deployments.ingress.learning.sampling import Sampler, Samples, add_answer
from deployments.messages import ScoreRequest, Timing
from deployments.registry.learner import LearnerEntry
from deployments.registry.model_registry import ModelRegistry
from deployments.registry.status import Status

MAX_STATE_CHARS = 20_000
"""A longer state always goes to the teacher, and is not recorded."""
_MAX_PENDING_AUDITS = 64
_AUDIT_RETRY_DELAYS_S = (1, 2, 4, 8, 16)
_OBSERVATION_BYTES, _QUESTION_BYTES, _OPTION_BYTES = 2048, 200, 32  # estimates of their memory


class LearningRouter:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry, self.client, self._sampler = registry, LearnerClient(registry), Sampler()
        self._remote_teacher: Teacher | None = None
        """As its last response identified it."""
        self._audit_tasks: set[asyncio.Task[None]] = set()

    async def resolve_name(self, model: str, tenant: str) -> str | None:
        """Like the registry's, but it knows `tenant`'s learned versions, and no other's."""
        if self._is_learned(model):
            if model not in self.client.routes.version_tenants:
                await self.client.sync_routes()  # another replica may have just returned it
            if self.client.routes.version_tenants.get(model) == tenant:
                return model
        if self._names_remote_teacher(model):
            return model
        return self._registry.resolve_name(model)

    async def decide_state(
        self, context: RequestContext, state_index: int, message: ScoreRequest
    ) -> DecisionResult:
        entry, model = self._registry.learner, message.request.model
        if entry is None:
            return await dispatch_request(self._registry, message)
        teacher = self._get_teacher(entry)
        if teacher and self._names_remote_teacher(model):
            answer = ask_model(self._registry, teacher.name, entry.teacher_url, message)
        elif self._is_learned(model):
            answer = self._answer_pinned(entry, message)
        elif teacher and self._registry.is_latest(model):
            answer = self._answer_alias(entry, teacher, context, state_index, message)
        else:
            return await dispatch_request(self._registry, message)
        try:
            async with asyncio.timeout(deadline_s := message.limits.deadline_s):
                return await answer
        except TimeoutError:
            if (latest := self._registry.get_version(LATEST)) and latest.status != "ready":
                raise self._registry.build_unavailable_error(latest) from None
            raise DeadlineExceeded(f"No answer within {deadline_s=:g}.") from None

    def get_status(self) -> tuple[Status, str]:
        """Return whether learning has started, and the reason if it cannot."""
        if (entry := self._registry.learner) is None:
            return "ready", ""
        if entry.status == "failed":
            return "failed", entry.reason
        if (host := self._registry.encoders.start_host(self.client.encoder_key)) is None:
            return "loading", ""
        if host.status == "failed":
            return "failed", host.reason
        if (
            (latest := self._registry.get_version(LATEST))
            and latest.metadata
            and latest.metadata.fallback
        ):
            return "failed", f"{latest.name} is a cascade, so it cannot be a teacher."
        return "ready" if host.status == "ready" and not self.client.is_loading else "loading", ""

    def _get_teacher(self, entry: LearnerEntry) -> Teacher | None:
        """Return None while the alias is unresolved, or if it names a cascade."""
        if entry.teacher_name and entry.public_url:
            identity = entry.teacher_name, entry.public_url
            known = (self._remote_teacher, self.client.routes.teacher)
            return next((t for t in known if t and t[:2] == identity), Teacher(*identity, ""))
        version = self._registry.get_version(LATEST)
        if not (version and version.metadata) or version.metadata.fallback:
            return None
        return Teacher(version.name, None, version.metadata.digest)

    async def flush_records(self, timeout_s: float) -> None:
        """Finish the pending audits and send what is buffered, as far as `timeout_s` allows."""
        with suppress(TimeoutError, CompassError):
            async with asyncio.timeout(timeout_s):
                if self._audit_tasks:
                    await asyncio.wait(self._audit_tasks, timeout=timeout_s / 2)
                await self.client.sync_routes()

    def _names_remote_teacher(self, model: str) -> bool:
        """Whether `model` is the pinned name in a remote teacher's responses."""
        entry = self._registry.learner
        if not (entry and entry.teacher_url and (teacher := self._get_teacher(entry))):
            return False
        is_pinned = bool(model) and not model.endswith("latest")
        return is_pinned and model == teacher.revision and model not in self._registry.versions

    def _is_learned(self, model: str) -> bool:
        is_candidate = model.startswith(LEARNED_PREFIX) and self._registry.learner is not None
        return is_candidate and model not in self._registry.versions

    async def _answer_pinned(self, entry: LearnerEntry, message: ScoreRequest) -> DecisionResult:
        """Nothing is recorded, and its fallback is the teacher that it was certified against."""
        name = message.request.model
        await self.resolve_name(name, message.tenant)
        plan = RequestPlan(pipeline := await self.client.get_pipeline(name), message.request)
        timings = await run_encoder_stage(self._registry, self.client.encoder_key, plan, message)
        if request := plan.get_fallback_request():
            fallback_name, url = self._resolve_fallback(entry, pipeline)
            fallback_message = message._replace(request=request)
            result = await ask_model(self._registry, fallback_name, url, fallback_message)
            plan.record_fallback(result.response)
            timings += result.timings
        return DecisionResult.from_plan(plan, timings)

    def _resolve_fallback(self, entry: LearnerEntry, pipeline: Pipeline) -> tuple[str, str | None]:
        """A stored URL is called only if the config still names it."""
        if (version := pipeline.version) and (fallback := version.spec.fallback):
            if fallback.url and fallback.url == entry.public_url:
                return fallback.name, entry.teacher_url
            deployed = self._registry.versions.get(fallback.name)
            if deployed and deployed.version_id.digest == version.fallback_digest:
                return fallback.name, None
        raise Unavailable(f"The teacher of {pipeline.name} is no longer in this server's config.")

    async def _answer_alias(
        self,
        entry: LearnerEntry,
        teacher: Teacher,
        context: RequestContext,
        state_index: int,
        message: ScoreRequest,
    ) -> DecisionResult:
        request, client, created_at = message.request, self.client, time.time()
        # Whether a request is sampled must not depend on its content or its answers.
        can_sample = client.is_recording and len(self._audit_tasks) < _MAX_PENDING_AUDITS
        draw = random.random() if can_sample else 1.0
        if (char_count := len(format_content(request.state))) > MAX_STATE_CHARS:
            return (await self._ask_teacher(entry, teacher, message))[0]
        samples = self._sampler.sample_questions(request, message.tenant, client.routes, draw)

        plan, timings = await self._apply_heads(teacher, message)
        answered_by = None
        if plan is None:
            result, answered_by = await self._ask_teacher(entry, teacher, message)
        else:
            if escalated := plan.get_fallback_request():
                escalation = message._replace(request=escalated)
                result, answered_by = await self._ask_teacher(entry, teacher, escalation)
                plan.record_fallback(result.response)
                timings += result.timings
            result = DecisionResult.from_plan(plan, timings)
        if not samples:
            return result

        for name, observed in samples.items():
            answer = result.response.answers[name]
            samples[name] = add_answer(observed, answer, bool(plan) and not answer.escalated)
        observation = Observation(
            context.request_id,
            state_index,
            message.tenant,
            context.tenant.name,
            created_at,
            request.state,
            plan.encoder_result.embedding if plan and plan.encoder_result else None,
            answered_by,
            list(samples.values()),
        )
        self._add_observation(observation, char_count)
        audits = {n: o for n, o in samples.items() if o.is_sampled and o.head_verdict is not None}
        if audits:
            audit = self._audit_answers(entry, teacher, message, observation, audits, char_count)
            task = asyncio.create_task(audit, context=contextvars.Context())
            self._audit_tasks.add(task)
            task.add_done_callback(self._audit_tasks.discard)
        return result

    async def _apply_heads(
        self, teacher: Teacher, message: ScoreRequest
    ) -> tuple[RequestPlan | None, list[Timing]]:
        """Return no plan if no question has a head, or if the encoder fails."""
        client = self.client
        pipeline = client.pipelines.get(client.routes.current_versions.get(message.tenant, ""))
        if pipeline and client.routes.teacher == teacher and client.is_encoder_ready:
            plan, key = RequestPlan(pipeline, message.request), client.encoder_key
            # An overload is not suppressed, since the teacher would then get all of the excess.
            with suppress(UsageError, Unavailable, ModelError, TimeoutError):
                async with asyncio.timeout(message.max_wait_s + 1):
                    if plan.heads:
                        return plan, await run_encoder_stage(self._registry, key, plan, message)
        return None, []

    async def _ask_teacher(
        self, entry: LearnerEntry, teacher: Teacher, message: ScoreRequest
    ) -> tuple[DecisionResult, Teacher]:
        result = await ask_model(self._registry, teacher.name, entry.teacher_url, message)
        if teacher.url:
            teacher = self._remote_teacher = teacher._replace(revision=result.response.model)
        return result, teacher

    async def _audit_answers(
        self,
        entry: LearnerEntry,
        teacher: Teacher,
        message: ScoreRequest,
        observation: Observation,
        audits: Samples,
        char_count: int,
    ) -> None:
        """A busy teacher is retried: losing only the heads' rows would understate their errors."""
        questions = {name: message.request.questions[name] for name in audits}
        message = message._replace(
            request=message.request.model_copy(update={"questions": questions})
        )
        for delay_s in (0, *_AUDIT_RETRY_DELAYS_S):
            await asyncio.sleep(delay_s)
            try:
                async with asyncio.timeout(message.limits.deadline_s):
                    result, answered_by = await self._ask_teacher(entry, teacher, message)
            except UsageError:
                break
            except CompassError, TimeoutError:
                continue
            answers = result.response.answers
            audited = [add_answer(o, answers[name], False) for name, o in audits.items()]
            observation = observation._replace(teacher=answered_by, questions=audited)
            return self._add_observation(observation, char_count)
        self.client.count_dropped(1)

    def _add_observation(self, observation: Observation, char_count: int) -> None:
        option_count = sum(len(o.teacher_probabilities or ()) for o in observation.questions)
        size_bytes = _OBSERVATION_BYTES + 4 * char_count + _OPTION_BYTES * option_count
        size_bytes += _QUESTION_BYTES * len(observation.questions)
        self.client.add_observation(observation, size_bytes)
