"""The stored head and the reported metrics of one tuned question."""

from dataclasses import dataclass
from typing import Any, Literal

from compass.contract.tuned import Measured
from compass.evaluation.budget import Certificate
from compass.evaluation.metrics import Summary, compute_summary
from compass.evaluation.recall import MIN_TESTABLE_ROWS, OptionCounts, count_options
from compass.evaluation.threshold import Threshold
from compass.runtime.encoder_head import EncoderHead
from compass.tuning.dataset import MIN_LABELS_PER_OPTION, LabelSource
from compass.tuning.search import SearchResult
from compass.tuning.selection import Method
from compass.versions.head_files import Tensors
from compass.versions.spec import Head


@dataclass(frozen=True)
class Cost:
    """What a question adds to a request."""

    tokens: int
    tokens_untuned: int
    layers: int
    """The number of the language model's layers that the state must pass through."""
    layers_untuned: int


@dataclass(frozen=True)
class ComparedCandidate:
    """The best candidate of one method, by cross-validation on `n` rows."""

    method: Method
    n: int
    accuracy: float
    log_loss: float


@dataclass(frozen=True)
class QuestionResult:
    """Every metric is on the evaluation rows of a `RowSplit`, and None if there are none.

    Its field names are those of `compass tune --json`.
    """

    task: str
    question: str
    type: str
    method: Method
    head: Head
    cost: Cost
    n_labels: int
    labelled_by: Literal["people", "model"]
    """The source of the evaluation labels. With `model`, each accuracy is agreement with it."""
    before: Summary | None
    """Of the base without any head, possibly on a sample of the rows."""
    after: Summary | None
    majority_baseline: float | None
    """The accuracy of always answering the most frequent label."""
    candidates: list[ComparedCandidate]
    recalls: list[OptionCounts]
    threshold: Threshold | None
    unlabelled_options: list[str]
    rare_options: list[str]
    """Those with too few labels for a state head."""
    untestable_options: list[str]
    """Those with fewer than `MIN_TESTABLE_ROWS` evaluation rows."""
    ignored_label_count: int
    """The number of unconfirmed answers that were neither fitted nor evaluated."""
    replaces_head: bool
    certificate: Certificate | None = None
    """In a cascade, from held-out cases. Without one, the question always goes to the fallback."""


def build_result(
    search: SearchResult, target_accuracy: float, replaces_head: bool
) -> QuestionResult:
    dataset, row_count = search.dataset, len(search.dataset.rows_by_state)
    is_human = search.split.label_source is LabelSource.HUMAN
    labelled_by: Literal["people", "model"] = "people" if is_human else "model"
    summaries = {
        method: compute_summary(
            sample.probabilities, sample.labels, dataset.question.type == "score"
        )
        for method, sample in (search.compared | {search.candidate.method: search.after}).items()
        if sample.labels
    }
    before, after = summaries.get("none"), summaries.get(search.candidate.method)
    threshold = search.after.find_threshold(target_accuracy)
    measured = None
    if after:
        measured = Measured(
            n_labels=row_count,
            labelled_by=labelled_by,
            accuracy=after.accuracy,
            calibration_error=after.calibration_error,
            threshold=threshold.at_least if threshold else None,
            threshold_accuracy=target_accuracy if threshold else None,
        )
    head = _build_head(search, measured)
    token_count, layer_count = search.untuned_cost
    cost = Cost(token_count, token_count, layer_count, layer_count)
    if head.is_state_head or head.is_encoder_head:
        cost = Cost(0, token_count, head.layer or 0, layer_count)
    keys = [option.key for option in dataset.question.options]
    recalls = count_options(
        keys, [keys[i] for i in search.after.labels], [keys[i] for i in search.after.verdicts]
    )
    return QuestionResult(
        task=dataset.task,
        question=dataset.name,
        type=dataset.question.type,
        method=search.candidate.method,
        head=head,
        cost=cost,
        n_labels=row_count,
        labelled_by=labelled_by,
        before=before,
        after=after,
        majority_baseline=max(row.row_count for row in recalls) / after.n if after else None,
        candidates=[
            ComparedCandidate(m, s.n, s.accuracy, s.log_loss) for m, s in summaries.items()
        ],
        recalls=recalls,
        threshold=threshold,
        unlabelled_options=dataset.find_rare_options(min_labels=1),
        rare_options=dataset.find_rare_options(MIN_LABELS_PER_OPTION),
        untestable_options=[row.option for row in recalls if row.row_count < MIN_TESTABLE_ROWS],
        ignored_label_count=dataset.ignored_label_count,
        replaces_head=replaces_head,
    )


def get_head_tensors(search: SearchResult) -> Tensors:
    """Return the head's entries in `heads.safetensors`."""
    key, head = search.dataset.key, search.head
    tensors = search.gate.to_tensors(key) if search.gate else {}
    if isinstance(head, EncoderHead):
        tensors[key] = head.weight
    elif head and head.stored_weight is not None:
        tensors[key] = head.stored_weight.numpy()
    return tensors


def _build_head(search: SearchResult, measured: Measured | None) -> Head:
    """An unchanged question gets an identity head, which stores its wording and threshold."""
    dataset, candidate, head = search.dataset, search.candidate, search.head
    fields: dict[str, Any] = {"has_gate": search.gate is not None}
    if isinstance(head, EncoderHead):
        fields |= {"feature": "embedding", "scale": 0.0, "bias": head.bias.tolist()}
    elif head is not None:
        fields["layer"], fields["feature"] = candidate.feature_key or (None, None)
        fields["scale"] = 0.0 if candidate.method == "state head" else head.scale
        fields["bias"] = head.bias.tolist() if head.bias.any() else None
    return Head(id=dataset.name, question=dataset.question, measured=measured, **fields)
