"""Decides where each question of a request is answered, and merges the answers.

A request has up to three stages: the sentence encoder, the language model, and a cascade's
fallback. This module runs none of them, so a server's ingress and a local decider share it.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from compass.contract.limits import Limits
from compass.contract.request import Question, Request, format_content
from compass.contract.response import Answer, Response, Usage, build_answer, compute_softmax
from compass.contract.tuned import TunedQuestion, find_by_question
from compass.encoders.messages import EncoderRequest, EncoderResult
from compass.encoders.texts import format_option
from compass.errors import CompassError, ModelError, TooManyTokens, Unavailable
from compass.runtime.encoder_head import EncoderHead, Gate, get_tensor
from compass.runtime.paths.narrowing import StateNarrower
from compass.versions.directory import HEADS_FILE
from compass.versions.head_files import read_tensors
from compass.versions.version import Version

_MAX_UNCHECKED_CHARS = 8000
_MAX_CHARS_PER_TOKEN = 16


class _TunedHead(NamedTuple):
    threshold: float | None
    gate: Gate | None = None
    encoder_head: EncoderHead | None = None


class Pipeline:
    """The stages of one version. Without `version`, it has only a language model."""

    def __init__(
        self, name: str, tuned: Sequence[TunedQuestion], version: Version | None = None
    ) -> None:
        self.name, self.version = name, version
        self.heads = {
            t.key: _TunedHead(t.measured.threshold if t.measured else None) for t in tuned
        }
        self.slot_keys = {entry.slot for entry in tuned if entry.slot}
        self.is_cascade = bool(version and version.spec.fallback)
        self.uses_similarity = bool(version and version.spec.similarity)
        if version and version.spec.encoder:
            self._load_encoder_heads(version)

    @classmethod
    def from_version(cls, version: Version) -> Pipeline:
        return cls(version.spec.name, version.tuned, version)

    def check_size(self, embedding_size: int) -> None:
        """Raise `Unavailable` unless every head and gate applies to the encoder's embeddings."""
        embeddings = np.ones((1, embedding_size), np.float32)
        try:
            for _, gate, encoder_head in self.heads.values():
                distances = gate.compute_distances(embeddings) if gate else np.zeros(1)
                if encoder_head:
                    encoder_head.compute_scores(embeddings, distances)
        except ValueError:
            raise Unavailable(f"Invalid {HEADS_FILE}: it does not fit {embedding_size=}.") from None

    def _load_encoder_heads(self, version: Version) -> None:
        tensors = read_tensors(version)
        for key, spec in version.spec.heads.items():
            gate, head = Gate.from_tensors(tensors, key) if spec.has_gate else None, None
            if spec.is_encoder_head:
                bias = np.array(spec.bias or 0, np.float32)
                head = EncoderHead(get_tensor(tensors, key), bias)
            self.heads[key] = self.heads[key]._replace(gate=gate, encoder_head=head)


class RequestPlan:
    """For each stage in order: get its request, and unless that is None, record its result."""

    def __init__(self, pipeline: Pipeline, request: Request) -> None:
        self.pipeline, self.request = pipeline, request
        self.heads = {
            name: head
            for name, question in request.questions.items()
            if (head := find_by_question(pipeline.heads, question))
        }
        """By question id, for the questions that have one."""
        # In a cascade, a head with no certified threshold would never be accepted.
        self._heads = {
            name: head
            for name, head in self.heads.items()
            if head.threshold is not None or not pipeline.is_cascade
        }
        self._model_questions = {
            name: question
            for name, question in request.questions.items()
            if (
                not head.encoder_head
                if (head := self._heads.get(name))
                else not pipeline.is_cascade
            )
        }
        self._out_of_distribution_ids: set[str] = set()
        self._answers: dict[str, Answer] = {}
        self._input_tokens = self._fallback_tokens = 0
        self.encoder_result: EncoderResult | None = None

    @property
    def similarities(self) -> Mapping[str, Sequence[float]]:
        return self.encoder_result.similarities if self.encoder_result else {}

    def get_length_check(self) -> Request | None:
        """Return the request if the language model should check its state's length first.

        Otherwise the encoder could spend seconds on a state that the language model then rejects.
        """
        version = self.pipeline.version
        if not (version and version.spec.encoder and self._model_questions):
            return None
        is_long = len(format_content(self.request.state)) > _MAX_UNCHECKED_CHARS
        return self.request if is_long and not self.pipeline.is_cascade else None

    def get_encoder_request(self, limits: Limits, tenant: str = "") -> EncoderRequest | None:
        questions, version = self._get_compared_questions(), self.pipeline.version
        options = {name: tuple(map(format_option, q.options)) for name, q in questions.items()}
        if not options and not any(head.gate or head.encoder_head for head in self._heads.values()):
            return None
        # The language model has its own tokenizer. If it runs too, it enforces the exact limit.
        max_tokens = limits.max_prompt_tokens * (2 if self._model_questions else 1)
        text, subjects = format_content(self.request.state), {}
        if questions and version and version.spec.narrows_paths:
            # This runs in an ingress's event loop, before any token limit has been checked.
            instructions = (format_content(q.instructions) for q in questions.values())
            char_count = sum(map(len, chain([text], instructions, *options.values())))
            if char_count <= _MAX_CHARS_PER_TOKEN * limits.max_request_tokens:
                subjects = StateNarrower(self.request.state).format_subjects(questions)
        return EncoderRequest(
            text, options, max_tokens, limits.max_request_tokens, tenant, subjects
        )

    def record_embedding(self, result: EncoderResult) -> None:
        self.encoder_result, self._input_tokens = result, result.token_count
        embeddings = result.embedding[None]
        for name, (_, gate, encoder_head) in self._heads.items():
            distances = gate.compute_distances(embeddings) if gate else np.zeros(1)
            if not distances[0] <= 1:
                self._out_of_distribution_ids.add(name)
                if self.pipeline.is_cascade:
                    self._model_questions.pop(name, None)
            if encoder_head:
                self._add_answer(
                    name, encoder_head.compute_scores(embeddings, distances)[0].tolist()
                )

    def get_model_request(self) -> Request | None:
        return self._select_questions(self._model_questions)

    def record_scores(self, scores: Mapping[str, Sequence[float]], input_tokens: int) -> None:
        """`input_tokens` replaces the encoder's count, so that the state is counted once."""
        if missing := self._model_questions.keys() - scores.keys():
            raise ModelError(f"The model left {len(missing)} of the questions unanswered.")
        self._input_tokens = input_tokens
        for name in self._model_questions:
            self._add_answer(name, scores[name])

    def can_escalate(self, error: CompassError) -> bool:
        """Whether to continue after the model's `error`. A fallback may have a longer context."""
        return self.pipeline.is_cascade and isinstance(error, TooManyTokens)

    def get_fallback_request(self) -> Request | None:
        if not self.pipeline.is_cascade:
            return None
        accepted_ids = {name for name, answer in self._answers.items() if answer.clears_threshold}
        questions = self.request.questions.items()
        return self._select_questions({n: q for n, q in questions if n not in accepted_ids})

    def record_fallback(self, response: Response) -> None:
        self._fallback_tokens = response.usage.input_tokens
        self._input_tokens += self._fallback_tokens
        flags = {"clears_threshold": False, "escalated": True}
        for name in self.request.questions:
            if not (name in self._answers and self._answers[name].clears_threshold):
                self._answers[name] = response.answers[name].model_copy(update=flags)

    def build_response(self) -> Response:
        answers = {name: self._answers[name] for name in self.request.questions}
        usage = Usage(input_tokens=self._input_tokens, fallback_tokens=self._fallback_tokens)
        return Response(model=self.pipeline.name, answers=answers, usage=usage)

    def _get_compared_questions(self) -> dict[str, Question]:
        """Return the choices that need similarities, each in the wording that its head stores."""
        if not (self.pipeline.uses_similarity and (version := self.pipeline.version)):
            return {}
        questions = {}
        for name, question in self._model_questions.items():
            head = find_by_question(version.spec.heads, question)
            if question.type == "choice" and not (head and head.is_state_head):
                questions[name] = (head and head.question) or question
        return questions

    def _select_questions(self, questions: dict[str, Question]) -> Request | None:
        if len(questions) == len(self.request.questions):
            return self.request
        return self.request.model_copy(update={"questions": questions}) if questions else None

    def _add_answer(self, name: str, scores: Sequence[float]) -> None:
        answer = build_answer(self.request.questions[name], compute_softmax(scores))
        threshold = self._heads[name].threshold if name in self._heads else None
        is_sure = threshold is not None and answer.sureness >= threshold
        if is_sure and name not in self._out_of_distribution_ids:
            answer = answer.model_copy(update={"clears_threshold": True})
        self._answers[name] = answer
