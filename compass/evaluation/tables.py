"""Formats metrics as rows of text, for both the terminal and the report."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

from compass.data.formats.text import format_count, format_values
from compass.evaluation.aggregation import Aggregate, ModelMetrics
from compass.evaluation.card import MAX_SHORTFALL, CardCheck
from compass.evaluation.comparison import Comparison, Difference
from compass.evaluation.evaluate import Evaluation
from compass.evaluation.metrics import Summary
from compass.evaluation.selection import Measure

_NONE = "-"
_HEADINGS = {"accuracy": "Acc.", "agreement": "Agr."}
_CLAIMS = {
    ("accuracy", "better"): "{new} is more accurate than {old}",
    ("accuracy", "worse"): "{new} is less accurate than {old}",
    ("agreement", "better"): "{new} has higher agreement than {old}",
    ("agreement", "worse"): "{new} has lower agreement than {old}",
}
_NO_CLAIM = "These cases show no clear difference between {new} and {old}"


@dataclass(frozen=True)
class TextTable:
    """The first `text_column_count` columns hold users' text and may wrap. The rest are numeric.

    The report shows what follows the last newline of a cell as a note.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    totals: Sequence[Sequence[str]] = field(default_factory=list)
    text_column_count: int = 1
    note: str = ""


def format_caveats(evaluation: Evaluation) -> list[str]:
    """Return notes on the labels' source, on those excluded, and on tuned heads."""
    left_out, lines = evaluation.left_out, []
    if evaluation.measure == "agreement":
        lines.append(
            "Labels came from a model, so these metrics show agreement (Agr.) with that model, "
            "which may itself be wrong."
        )
    if left_out.model_labels:
        lines.append(
            f"Left out: {left_out.model_labels} labels from a model, for questions that have "
            "better labels."
        )
    if left_out.picked_cases:
        lines.append(
            f"Left out: {left_out.picked_cases} cases that were picked because a model was unsure, "
            "and so are a biased sample."
        )
    lines.extend(
        f"{model.name} is tuned for {format_values(ids)}. If it was fitted on these cases, its "
        "metrics here are too high. A version does not record its cases, so check that they differ."
        for model in evaluation.models
        if (ids := dict.fromkeys(entry.question for entry in model.questions if entry.has_head))
    )
    return lines


def build_quality_table(model: ModelMetrics, measure: Measure) -> TextTable:
    rows = [[f"{q.task} / {q.question}", *_format_summary(q.summary)] for q in model.questions]
    totals = []
    if model.overall.summary and len(rows) > 1:
        totals.append(["All answers", *_format_summary(model.overall.summary)])
    metrics = ["N", _HEADINGS[measure], "95% range", "Log loss", "Brier", "ECE", "MAE"]
    return TextTable(["Task / question", *metrics], rows, totals)


def build_threshold_table(model: ModelMetrics, measure: Measure) -> TextTable:
    rows = [
        [
            f"{entry.task} / {entry.question}",
            _format_number(decided.threshold),
            *map(format_percent, (decided.share, decided.accuracy)),
            format_interval(decided.accuracy_interval),
        ]
        for entry in model.questions
        if (decided := entry.decided)
    ]
    note = "Coverage is the fraction of answers that clear the version's threshold."
    columns = ["Task / question", "Threshold", "Coverage", _HEADINGS[measure], "95% range"]
    return TextTable(columns, rows, note=note if rows else "")


def build_task_table(model: ModelMetrics, measure: Measure) -> TextTable:
    totals = []
    if len(model.tasks) > 1:
        totals.append(["All cases", *_format_aggregate(model.overall)])
        totals.append(
            ["Mean over tasks", "", "", format_percent(model.mean_task_accuracy), "", "", ""]
        )
    return TextTable(
        ["Task", "Cases", "Failed", _HEADINGS[measure], "Timed", "p50 ms", "p99 ms"],
        [[task, *_format_aggregate(entry)] for task, entry in model.tasks.items()],
        totals,
        note="Timed cases were sent one at a time, each with all of its questions.",
    )


def build_kind_table(check: CardCheck) -> TextTable:
    card = "Card" if check.has_own_card else check.card_of
    return TextTable(
        ["Kind", "N", "Score", card, "Chance"],
        [
            [k.kind, str(k.n), *map(format_percent, (k.score, k.card, k.chance))]
            for k in check.kinds
        ],
        note="A score is the fraction of answers that match labels given by a program or a model.",
    )


def format_card_conclusion(check: CardCheck) -> str:
    if not check.kinds:
        return f"{check.model} answered none of the checks."
    subject, card = check.model, "its card"
    if not check.has_own_card:
        subject, card = f"{check.model} has no measured card. It", f"{check.card_of}'s"
    margin = f"more than {100 * MAX_SHORTFALL:g} points below {card}"
    if check.short:
        return f"{subject} is {margin} on {', '.join(check.short)}."
    return f"{subject} is nowhere {margin}."


def format_failure_count(model: ModelMetrics) -> str:
    totals = model.overall
    return f"{totals.failed} of {totals.cases} cases failed, and are left out of the metrics."


def build_failure_table(model: ModelMetrics, max_count: int) -> TextTable:
    rows = [astuple(failure) for failure in model.failures[:max_count]]
    return TextTable(
        ["Task", "Case", "Error"],
        rows,
        text_column_count=3,
        note=_format_truncation_note(len(model.failures), max_count),
    )


def build_difference_table(comparison: Comparison, measure: Measure) -> TextTable:
    overall = comparison.overall
    note = (
        f"Points are percentage points of {measure}. A positive number favours "
        f"{comparison.candidate}, and a negative one {comparison.baseline}."
    )
    if comparison.left_out:
        note += f" Cases left out because either model failed on them: {comparison.left_out}."
    return TextTable(
        ["Task", "N", "Fixed", "Broken", "Points", "95% range", "Finding"],
        [[task, *_format_difference(entry)] for task, entry in comparison.tasks.items()],
        [["All answers", *_format_difference(overall)]]
        if overall and len(comparison.tasks) > 1
        else [],
        note=note if overall else "",
    )


def build_change_table(comparison: Comparison, max_count: int) -> TextTable:
    return TextTable(
        ["Case / question", "Label", "Before", "After", "Effect"],
        [
            [f"{c.id} / {c.question}", c.label, c.before, c.after, c.effect]
            for c in comparison.changes[:max_count]
        ],
        text_column_count=4,
        note=_format_truncation_note(len(comparison.changes), max_count),
    )


def format_conclusion(comparison: Comparison, measure: Measure) -> str:
    return " ".join(format_finding(comparison, measure))


def format_finding(comparison: Comparison, measure: Measure) -> tuple[str, str]:
    """Return the finding, and the metrics that support it."""
    old, new, overall = comparison.baseline, comparison.candidate, comparison.overall
    if overall is None:
        return f"{new} and {old} cannot be compared.", "No case was answered by both."
    claim = _CLAIMS.get((measure, overall.verdict), _NO_CLAIM).format(new=new, old=old)
    low, high = overall.interval
    if overall.verdict == "unclear":
        interval = f"{_format_advantage(low, comparison)} to {_format_advantage(high, comparison)}"
    else:
        interval = " to ".join(f"{100 * end:.1f}" for end in sorted((abs(low), abs(high))))
    text = (
        f"{measure.capitalize()} is {overall.candidate_accuracy:.1%} against "
        f"{overall.baseline_accuracy:.1%}, on "
        f"{format_count(overall.n, 'answer')}. In percentage points, the difference "
        f"is {_format_advantage(overall.difference, comparison)} (95% range: {interval})."
    )
    worse = [task for task, entry in comparison.tasks.items() if entry.verdict == "worse"]
    if worse and overall.verdict != "worse":
        text += f" But {new} is worse on {', '.join(worse)}."
    return f"{claim}.", text


def _format_advantage(difference: float, comparison: Comparison) -> str:
    if difference == 0:
        return "0"
    name = comparison.candidate if difference > 0 else comparison.baseline
    return f"{100 * abs(difference):.1f} in favour of {name}"


def _format_summary(summary: Summary) -> list[str]:
    losses = (summary.log_loss, summary.brier, summary.calibration_error)
    return [
        str(summary.n),
        format_percent(summary.accuracy),
        format_interval(summary.accuracy_interval),
        *map(_format_number, losses),
        _format_number(summary.mean_absolute_error),
    ]


def _format_aggregate(totals: Aggregate) -> list[str]:
    accuracy, timed = totals.summary.accuracy if totals.summary else None, totals.latency
    times = [str(timed.n), f"{timed.p50_ms:.1f}", f"{timed.p99_ms:.1f}"] if timed else [_NONE] * 3
    return [str(totals.cases), str(totals.failed), format_percent(accuracy), *times]


def _format_difference(entry: Difference) -> list[str]:
    counts = map(str, (entry.n, entry.fixed, entry.broken))
    return [*counts, f"{100 * entry.difference:+.1f}", _format_points(entry), entry.verdict]


def _format_points(entry: Difference) -> str:
    return " to ".join(f"{100 * end:+.1f}" for end in entry.interval)


def format_interval(interval: tuple[float, float]) -> str:
    low, high = interval
    return f"{100 * low:.1f}-{high:.1%}"


def format_percent(value: float | None) -> str:
    return _NONE if value is None else f"{value:.1%}"


def _format_number(value: float | None) -> str:
    return _NONE if value is None else f"{value:.3f}"


def _format_truncation_note(n: int, max_count: int) -> str:
    return f"The first {max_count} of {n}; --json lists them all." if n > max_count else ""
