"""The progress of one request through a model, one prefill chunk at a time."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from compass.contract.request import QuestionType, Request
from compass.engine.base import ModelOutput
from compass.engine.planning.chunked_prefill import PrefillChunk, PrefillSchedule
from compass.engine.planning.prefix_tree import Node, PooledChunk
from compass.errors import CompassError
from compass.prompts.base import Suffix
from compass.runtime.heads import LoadedHead, QuestionOutput
from compass.runtime.shortlist import Shortlist


def get_shard_indices(nodes: Sequence[Node], shard_index: int, shard_count: int) -> range:
    """Split `nodes` into contiguous shards of similar token count, and return one's indices.

    No shard is empty, unless `shard_count` exceeds the number of nodes.
    """
    if shard_count == 1:
        return range(len(nodes))
    *starts, total = accumulate((node.token_count for node in nodes), initial=0)
    bounds = [0]
    for shard in range(1, shard_count):
        ideal = bisect_left(starts, total * shard / shard_count)
        bounds.append(max(bounds[-1] + 1, min(ideal, len(nodes) - shard_count + shard)))
    return range(len(nodes))[slice(*[*bounds, None][shard_index : shard_index + 2])]


@dataclass(eq=False)
class RequestState:
    """Until `next_chunk` is None: call `pop_chunk`, run the chunk, and call `record_result`.

    A chunk may be popped before the previous one has a result. Results must arrive in order.
    """

    request: Request
    input_tokens: int
    """The token count of the whole request, regardless of sharding and cache hits."""
    schedules: list[PrefillSchedule]
    prompts: dict[str, tuple[Suffix, int]]
    """By question id, the suffix and the output count of each question in the prefix tree."""
    shortlists: dict[str, Shortlist]
    """By question id, for each choice that uses similarities."""
    heads: dict[str, LoadedHead]
    """By question id, for those questions of this shard that have one."""
    temperatures: Mapping[QuestionType, float]
    layer_count: int

    def __post_init__(self) -> None:
        self._chunks: Iterator[tuple[PrefillSchedule, PrefillChunk]] = (
            (schedule, chunk) for schedule in self.schedules for chunk in schedule
        )
        self._next = next(self._chunks, None)
        self._in_flight: deque[tuple[PrefillSchedule, PrefillChunk]] = deque()
        self._outputs: list[ModelOutput] = []
        self._error: CompassError | None = None

    @property
    def next_chunk(self) -> PrefillChunk | None:
        return self._next[1] if self._next else None

    @property
    def is_finished(self) -> bool:
        return not (self._next or self._in_flight)

    def pop_chunk(self) -> PrefillChunk:
        assert self._next is not None
        self._in_flight.append(popped := self._next)
        self._next = next(self._chunks, None)
        return popped[1]

    def record_result(self, result: ModelOutput | CompassError) -> None:
        schedule, chunk = self._in_flight.popleft()
        if self._error:
            return
        if isinstance(result, CompassError):
            # Drop the other chunks too: they reference prefixes, and memory may have run out.
            self._error, self._next, self._chunks = result, None, iter(())
        else:
            self._outputs.append(result)
            schedule.finish_chunk(chunk)

    @property
    def remaining_tokens(self) -> float:
        """Weighted by depth: a token that exits after half the layers counts as 0.5."""
        return sum(
            s.remaining_tokens * (s.spec.exit_layer or self.layer_count) / self.layer_count
            for s in self.schedules
        )

    @property
    def computed_tokens(self) -> int:
        return sum(schedule.computed_tokens for schedule in self.schedules)

    @property
    def cached_tokens(self) -> int:
        return sum(schedule.cached_tokens for schedule in self.schedules)

    def get_pooled_chunks(self) -> list[PooledChunk]:
        """Return the pooled hidden states of the state, or raise the error of a failed chunk."""
        if self._error:
            raise self._error
        return next(s.pooled_chunks for s in self.schedules if s.spec.pool_state)

    def get_question_outputs(self) -> dict[str, QuestionOutput]:
        """Return an output for each key of `prompts`, or raise the error of a failed chunk."""
        if self._error:
            raise self._error
        if not self.prompts:
            return {}
        model_output, outputs, row = ModelOutput.from_parts(self._outputs), {}, 0
        for name, (suffix, output_count) in self.prompts.items():
            logits, hidden_states = model_output.slice_rows(row, output_count)
            temperature = self.temperatures.get(self.request.questions[name].type, 1.0)
            scores = suffix.readout(logits) / temperature
            if shortlist := self.shortlists.get(name):
                scores = shortlist.combine_scores(scores)
                if shortlist.is_long:
                    hidden_states = {layer: rows[:1] for layer, rows in hidden_states.items()}
            outputs[name] = QuestionOutput(scores, hidden_states)
            row += output_count
        return outputs

    def compute_scores(self) -> dict[str, list[float]]:
        """Return the option scores by question id. Their softmax is the answer."""
        scores = {}
        for name, output in self.get_question_outputs().items():
            head = self.heads.get(name)
            scores[name] = (head.score_question(output) if head else output.base_scores).tolist()
        for name, head in self.heads.items():
            if head.spec.is_state_head:
                scores[name] = head.score_state(self.get_pooled_chunks()).tolist()
        return scores
