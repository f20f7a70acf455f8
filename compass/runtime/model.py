"""A loaded version: its temperatures and heads, on a model runner that it may share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from compass.contract.limits import Limits
from compass.contract.request import Choice, Question, Request
from compass.contract.tuned import find_by_question
from compass.engine.planning.chunked_prefill import PrefillSpec
from compass.engine.planning.prefix_tree import Node
from compass.errors import CompassError, Unavailable
from compass.runtime import batching
from compass.runtime.heads import LoadedHead, load_heads
from compass.runtime.model_runner import ModelRunner, get_runner
from compass.runtime.paths.trees import NarrowedTrees
from compass.runtime.render import RenderedRequest
from compass.runtime.request_state import RequestState, get_shard_indices
from compass.runtime.settings import Settings
from compass.runtime.shortlist import Shortlist
from compass.runtime.startup_checks import check_sanity_scores
from compass.versions.version import Version
from compass.versions.weights import wrap_load_errors

type Similarities = Mapping[str, Sequence[float]]
"""By question id, the cosine between the state and each of `question.options`."""


class _RenderedRubric(NamedTuple):
    whole: RenderedRequest
    """Every question after the whole state. It determines the limits, the usage and the shards."""
    narrowed: NarrowedTrees | None
    """The questions that run after a narrowed state instead."""
    shortlists: dict[str, Shortlist]


class Model:
    """Reuses weights that this process has already loaded with the same `settings`.

    `cache_checks` skips start-up checks that the same weights and code have passed on this CPU.
    """

    def __init__(
        self,
        version: Version,
        settings: Settings = Settings(),
        *,
        cache_checks: bool = False,
        runner: ModelRunner | None = None,
    ) -> None:
        self.version, self.name = version, version.spec.name
        self.runner = runner = runner or get_runner(version, settings, cache_checks)
        spec, max_tokens = version.spec, runner.context_tokens
        self.context_tokens = min(max_tokens, spec.context_tokens or max_tokens)
        self.temperatures = runner.prompt_format.temperatures | spec.temperatures
        with wrap_load_errors(self.name):
            if runner.weights_key != version.weights_key:
                raise Unavailable(f"{runner.weights_key=} does not match {version.weights_key=}.")
            self.heads = load_heads(version, runner.layer_count, runner.hidden_size)
            check_sanity_scores(runner.sanity_scores, self.temperatures, spec.min_obvious_share)

    def prepare_request(
        self,
        request: Request,
        limits: Limits = Limits(),
        tenant: str = "",
        shard: tuple[int, int] = (0, 1),
        similarities: Similarities | None = None,
    ) -> RequestState:
        """Every shard counts the whole request, so limits and usage do not depend on `shard`.

        A question with a state head is not tokenized, and the first shard answers it. A choice
        that is absent from `similarities` is answered by the language model alone.
        """
        questions: dict[str, Question] = {}
        state_heads: dict[str, LoadedHead] = {}
        question_heads: dict[str, LoadedHead] = {}
        for name, question in request.questions.items():
            if (head := find_by_question(self.heads, question)) is None:
                questions[name] = question
            elif head.spec.is_state_head:
                state_heads[name] = head
            else:  # render the wording that the head was fitted on
                questions[name], question_heads[name] = head.spec.question or question, head
        rubric = self._render_rubric(request, questions, similarities, limits, tenant)
        names = list(questions)
        indices = {names[i]: i for i in get_shard_indices(rubric.whole.root.children, *shard)}
        heads = {name: question_heads[name] for name in indices if name in question_heads}
        layers = tuple({head.spec.layer for head in heads.values() if head.spec.layer})
        state_layer = None
        if state_heads and shard[0] == 0:
            heads |= state_heads
            state_layer = max(head.spec.layer or 0 for head in state_heads.values())
        return self._build_state(request, rubric, indices, heads, layers, state_layer, tenant)

    def check_state_length(self, request: Request, limits: Limits) -> None:
        self._render_rubric(request, {}, None, limits, "")

    def prepare_question_features(
        self, request: Request, layers: tuple[int, ...], similarities: Similarities | None = None
    ) -> RequestState:
        """For tuning: ignore the heads, and keep every question's hidden states at `layers`."""
        rubric = self._render_rubric(request, request.questions, similarities, Limits(), "")
        indices = {name: index for index, name in enumerate(request.questions)}
        return self._build_state(request, rubric, indices, {}, layers, None, "")

    def prepare_state_features(self, request: Request, exit_layer: int) -> RequestState:
        """For tuning: run the state alone, and keep its hidden states up to `exit_layer`."""
        rubric = self._render_rubric(request, {}, None, Limits(), "")
        return self._build_state(request, rubric, {}, {}, (), exit_layer, "")

    def run_requests[T: RequestState | CompassError](self, entries: Iterable[T]) -> Iterator[T]:
        return batching.run_requests(self.runner, entries)

    def _build_shortlists(
        self, questions: Mapping[str, Question], similarities: Similarities | None
    ) -> dict[str, Shortlist]:
        if not (similarities and (config := self.version.spec.similarity)):
            return {}
        return {
            name: Shortlist.from_similarities(question, similarities[name], config)
            for name, question in questions.items()
            if isinstance(question, Choice) and name in similarities
        }

    def _render_rubric(
        self,
        request: Request,
        questions: dict[str, Question],
        similarities: Similarities | None,
        limits: Limits,
        tenant: str,
    ) -> _RenderedRubric:
        if limits.max_prompt_tokens > self.context_tokens:
            limits = limits.model_copy(update={"max_prompt_tokens": self.context_tokens})
        shortlists, renderer = self._build_shortlists(questions, similarities), self.runner.renderer
        shortlisted = questions | {name: s.question for name, s in shortlists.items()}
        whole, narrowed = renderer.render_request(request.state, shortlisted, limits, tenant), None
        if self.version.spec.narrows_paths:
            narrowed = NarrowedTrees(renderer, request.state, questions, shortlisted, limits)
        return _RenderedRubric(whole, narrowed, shortlists)

    def _build_state(
        self,
        request: Request,
        rubric: _RenderedRubric,
        indices: dict[str, int],
        heads: dict[str, LoadedHead],
        feature_layers: tuple[int, ...],
        state_layer: int | None,
        tenant: str,
    ) -> RequestState:
        """`indices` maps the id of each question to run to its index in `rubric.whole`."""
        root, suffixes, state_tokens, span = rubric.whole
        narrowed_roots, names = (
            rubric.narrowed.select_roots(indices) if rubric.narrowed else ([], [])
        )
        specs = [
            PrefillSpec(node, range(span.start, len(node.tokens)), feature_layers=feature_layers)
            for node in narrowed_roots
        ]
        pool_state, narrowed_names = False, set(names)
        if whole_indices := {n: i for n, i in indices.items() if n not in narrowed_names}:
            shard_root = Node(root.tokens, [root.children[i] for i in whole_indices.values()])
            # Rarely, a question merges with the state's last token, which is then not in the root.
            pool_state = state_layer is not None and len(root.tokens) >= span.stop
            span_in_root = range(span.start, min(span.stop, len(root.tokens)))
            specs.append(PrefillSpec(shard_root, span_in_root, pool_state, feature_layers))
        if state_layer is not None and not pool_state:
            specs.append(PrefillSpec(Node(state_tokens), span, True, exit_layer=state_layer))
        ordered = {name: indices[name] for name in names} | whole_indices
        return RequestState(
            request,
            root.token_count,
            [self.runner.create_schedule(spec, tenant) for spec in specs],
            {name: (suffixes[i], root.children[i].output_count) for name, i in ordered.items()},
            rubric.shortlists,
            heads,
            self.temperatures,
            self.runner.layer_count,
        )
