"""Features from the hidden states of a causal language model."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from compass.contract.request import Content, Question, Request, format_content
from compass.engine.planning.feature_layers import get_question_layers, get_state_layers
from compass.runtime.heads import QuestionOutput, compute_state_features
from compass.runtime.model import Model
from compass.runtime.paths.narrowing import StateNarrower
from compass.runtime.request_state import RequestState
from compass.tuning.cache import FeatureCache, Tensors, compute_cache_key
from compass.tuning.embeddings import EmbeddingStore
from compass.tuning.features import FeatureKey, Features, QuestionSize
from compass.versions.spec import Feature

_BYTES_PER_FLOAT = 4
_ANSWER_FIELDS = {"temperatures", "encoder", "similarity", "narrows_paths"}


class CausalFeatureExtractor:
    """The `FeatureExtractor` of a version. It ignores the version's heads.

    `embeddings` is required if the version's choices use similarities.
    """

    def __init__(
        self, model: Model, cache: FeatureCache, embeddings: EmbeddingStore | None = None
    ) -> None:
        self._model, self._cache, self._embeddings = model, cache, embeddings
        self.layer_count = model.runner.layer_count
        self._state_layers = get_state_layers(self.layer_count)
        self._question_layers = tuple(get_question_layers(self.layer_count))
        self._bytes_per_layer = 2 * model.runner.hidden_size * _BYTES_PER_FLOAT  # mean and last
        self.bytes_per_state = len(self._state_layers) * self._bytes_per_layer
        self._weights_id = model.runner.weights_key, str(model.runner.dtype)
        self._answers_id = model.version.spec.model_dump_json(include=_ANSWER_FIELDS)

    def count_tokens(self, request: Request) -> int:
        return self._prepare_request(request, ()).input_tokens  # tokenizes, and runs nothing

    def measure_question(self, question: Question) -> QuestionSize:
        """A shortlist depends on the state, so it is estimated by the first options."""
        config = self._model.version.spec.similarity
        if config and question.type == "choice" and len(question.options) > config.max_full_options:
            criteria = dict(question.options[: config.shortlist_size])
            question = question.model_copy(update={"criteria": criteria})
        [node] = self._model.runner.renderer.render_request("", {"": question}).root.children
        byte_count = node.output_count * len(self._question_layers) * self._bytes_per_layer
        return QuestionSize(node.token_count, byte_count)

    def extract_state_features(
        self, states: Iterable[Content]
    ) -> Iterator[dict[FeatureKey, Tensor]]:
        if not self._state_layers:
            yield from ({} for _ in states)
            return
        items = list(states)
        keys = [compute_cache_key("state", self._weights_id, state) for state in items]
        for tensors in self._cache.map_cached(self._run_states, items, keys):
            features = {}
            for layer in self._state_layers:
                mean_and_last = torch.from_numpy(tensors[str(layer)])
                features[FeatureKey(layer, "state mean")] = mean_and_last.chunk(2, dim=1)[0]
                features[FeatureKey(layer, "state mean and last")] = mean_and_last
            yield features

    def extract_question_features(
        self, requests: Iterable[Request]
    ) -> Iterator[dict[str, Features]]:
        """Each pair of a state and a question is cached, so a changed question is read alone."""
        items = list(requests)
        pairs = [(request, name) for request in items for name in request.questions]
        model_id = self._weights_id, self._answers_id
        keys = [
            compute_cache_key("question", model_id, r.state, r.questions[name].fingerprint)
            for r, name in pairs
        ]
        entries = self._cache.map_cached(self._run_questions, pairs, keys)
        for request in items:
            yield {name: self._build_features(next(entries)) for name in request.questions}

    def _prepare_request(self, request: Request, layers: tuple[int, ...]) -> RequestState:
        spec, similarities = self._model.version.spec, {}
        if spec.similarity and (store := self._embeddings):
            choices = {name: q for name, q in request.questions.items() if q.type == "choice"}
            texts = dict.fromkeys(choices, format_content(request.state))
            if spec.narrows_paths:
                texts |= StateNarrower(request.state).format_subjects(choices)
            for name, question in choices.items():
                [subject] = store.get_embeddings([texts[name]])
                similarities[name] = (store.get_option_embeddings(question) @ subject).tolist()
        return self._model.prepare_question_features(request, layers, similarities)

    def _run_states(self, states: list[Content]) -> Iterator[Tensors]:
        requests = (Request.model_construct(state=state, questions={}) for state in states)
        pending = (self._model.prepare_state_features(r, self._state_layers[-1]) for r in requests)
        for finished in self._model.run_requests(pending):
            chunks = finished.get_pooled_chunks()
            yield {
                str(layer): compute_state_features(chunks, layer, "state mean and last").numpy()
                for layer in self._state_layers
            }

    def _run_questions(self, pairs: list[tuple[Request, str]]) -> Iterator[Tensors]:
        requests: dict[int, Request] = {}
        for request, name in pairs:
            subset = Request.model_construct(state=request.state, questions={})
            requests.setdefault(id(request), subset).questions[name] = request.questions[name]
        pending = (self._prepare_request(r, self._question_layers) for r in requests.values())
        for finished in self._model.run_requests(pending):
            outputs = finished.get_question_outputs()
            for output in map(outputs.__getitem__, finished.request.questions):
                layers = {str(layer): t.numpy() for layer, t in output.hidden_states.items()}
                yield layers | {"scores": output.base_scores.numpy()}

    def _build_features(self, tensors: Tensors) -> Features:
        by_layer = {layer: torch.from_numpy(tensors[str(layer)]) for layer in self._question_layers}
        output = QuestionOutput(torch.from_numpy(tensors["scores"]), by_layer)
        kinds: list[Feature] = ["last", "mean"]
        node_count = min(map(len, by_layer.values()), default=0)
        if self._model.runner.prompt_format.branch_per_option and node_count > 1:
            kinds.append("branches")
        hidden_states = {
            FeatureKey(layer, kind): output.get_features(layer, kind)
            for layer in self._question_layers
            for kind in kinds
        }
        return Features(output.base_scores, hidden_states)
