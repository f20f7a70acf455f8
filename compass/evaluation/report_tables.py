"""Formats the findings and the tables that only the report has."""

from collections.abc import Sequence

from compass.evaluation.breakdown import QuestionBreakdown, QuestionSeries, ThresholdResult
from compass.evaluation.recall import MIN_TESTABLE_ROWS
from compass.evaluation.selection import Measure
from compass.evaluation.tables import TextTable, format_interval, format_percent
from compass.evaluation.threshold import compute_min_row_count

MAX_OPTION_COUNT = 255
_MAX_REGRESSION_COUNT = 3
_HEAD_MARK = " †"


def format_model_name(series: QuestionSeries) -> str:
    return series.name + _HEAD_MARK * series.metrics.has_head


def format_recall_regressions(breakdowns: Sequence[QuestionBreakdown], number: int) -> list[str]:
    """Describe the options whose recall is significantly lower in the model at index `number`."""
    regressions = [
        (change, breakdown.title, breakdown.option_names[key])
        for breakdown in breakdowns
        for series in breakdown.all_series
        if series.number == number
        for key, change in series.recall_changes.items()
        if change.verdict == "worse"
    ]
    regressions.sort(key=lambda regression: regression[0].difference)
    lines = [
        f"Recall of “{option}” in {title} fell from {round(change.baseline_accuracy * change.n)} "
        f"of {change.n} to {round(change.candidate_accuracy * change.n)} of {change.n}."
        for change, title, option in regressions[:_MAX_REGRESSION_COUNT]
    ]
    if omitted_count := len(regressions) - len(lines):
        lines.append(f"Other options whose recall fell: {omitted_count}.")
    return lines


def build_question_table(breakdowns: Sequence[QuestionBreakdown], measure: Measure) -> TextTable:
    rows = [
        [
            breakdown.title,
            format_model_name(series),
            *_format_threshold(series.threshold, measure),
            _format_worst_option(breakdown, series),
        ]
        for breakdown in breakdowns
        for series in breakdown.all_series
    ]
    columns = ["Question", "Version", "Threshold", "Coverage", f"{measure.capitalize()} if decided"]
    return TextTable([*columns, "Worst option"], rows, text_column_count=6)


def build_option_table(breakdown: QuestionBreakdown) -> TextTable:
    """List the options that are a label or a verdict of any answer, lowest recall first."""
    all_series = breakdown.all_series
    keys = [
        key
        for key in breakdown.option_names
        if any(
            item.options[key].row_count + item.options[key].predicted_count for item in all_series
        )
    ]
    has_changes = any(series.recall_changes for series in all_series)
    rows = []
    for key in keys[:MAX_OPTION_COUNT]:
        for series in all_series:
            counts = series.options[key]
            row = [
                breakdown.option_names[key],
                format_model_name(series),
                _format_ratio(counts.correct_count, counts.row_count, "no labels")
                + _format_rarity(counts.row_count),
                _format_ratio(counts.correct_count, counts.predicted_count, "never answered"),
            ]
            rows.append([*row, _format_recall_change(series, key)] if has_changes else row)
    notes = []
    if len(keys) > MAX_OPTION_COUNT:
        notes.append(f"The {MAX_OPTION_COUNT} options with the lowest recall, of {len(keys)}.")
    if unused_count := len(breakdown.option_names) - len(keys):
        notes.append(f"Options that are never a label or an answer: {unused_count}.")
    columns = ["Option", "Version", "Recall", "Precision", *["Change in recall"] * has_changes]
    return TextTable(columns, rows, text_column_count=len(columns), note=" ".join(notes))


def _format_threshold(result: ThresholdResult, measure: Measure) -> list[str]:
    """Return the cells for the threshold, its coverage, and the accuracy of what it decides."""
    if result.stored and result.stored.labelled_by == "model":
        measure = "agreement"
    decided, target_accuracy = result.decided, result.target_accuracy or 0
    target = f"{100 * target_accuracy:g}% {measure}"
    if result.stored and result.stored.error_budget:
        target = f"an error budget of {100 * result.stored.error_budget:g}%"
    if decided is None:
        if not target_accuracy:
            return ["none\nno single head answers it in this cascade", "", ""]
        min_count = compute_min_row_count(target_accuracy)
        if result.row_count < min_count:
            return [f"too few cases\n{result.row_count}, and {target} needs {min_count}", "", ""]
        return [f"none certified\nfor {target}, on {result.row_count} cases", "", ""]
    source = "stored by tune" if result.stored else "certified on these cases"
    source += ", and only for familiar states" * result.has_gate
    accuracy = "none decided"
    if decided.accuracy is not None:
        warning = ", below the target" * (decided.accuracy_interval[1] < target_accuracy)
        accuracy = f"{format_percent(decided.accuracy)}{warning}"
        accuracy += f"\nrange {format_interval(decided.accuracy_interval)}"
    coverage = _format_ratio(result.decided_count, result.row_count)
    return [f"{decided.threshold:.3f}\nfor {target}, {source}", coverage, accuracy]


def _format_worst_option(breakdown: QuestionBreakdown, series: QuestionSeries) -> str:
    worst = series.worst_option
    if worst.recall == 1:
        return "none missed"
    return (
        f"{breakdown.option_names[worst.option]}\nrecall {format_percent(worst.recall)}, "
        f"{worst.correct_count} of {worst.row_count}{_format_rarity(worst.row_count)}"
    )


def _format_recall_change(series: QuestionSeries, key: str) -> str:
    if (change := series.recall_changes.get(key)) is None:
        return ""
    if change.difference == 0:
        return "no change"
    direction = "higher" if change.difference > 0 else "lower"
    finding = "may be chance" if change.verdict == "unclear" else f"clearly {change.verdict}"
    return f"{100 * abs(change.difference):.1f} points {direction}\n{finding}"


def _format_ratio(count: int, total: int, empty_text: str = "") -> str:
    return f"{format_percent(count / total)}\n{count} of {total}" if total else empty_text


def _format_rarity(row_count: int) -> str:
    return ", too rare to test" if 0 < row_count < MIN_TESTABLE_ROWS else ""
