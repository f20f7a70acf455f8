"""Formats the output of `compass tune`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from compass.cli.terminal import print_json, print_section, sanitize_text, stdout
from compass.evaluation.recall import MIN_TESTABLE_ROWS, sort_by_recall

if TYPE_CHECKING:
    from compass.tuning.results import QuestionResult
    from compass.tuning.run import Tuning
    from compass.versions.spec import Fallback

_MAX_LISTED_OPTIONS = 8
_METHOD_NAMES = {
    "encoder head": "encoder head",
    "state head": "state head",
    "none": "untuned base",
    "temperature": "temperature",
    "bias": "bias per option",
    "head": "question head",
}


def print_tuning(tuning: Tuning, target_accuracy: float, as_json: bool, output: Path) -> None:
    from compass.tuning.dataset import MIN_STATES

    if as_json:
        results = [asdict(r) | {"head": r.head.model_dump(mode="json")} for r in tuning.results]
        name, too_few = tuning.version.spec.name, tuning.too_few
        print_json({"name": name, "output": str(output), "questions": results, "too_few": too_few})
        return
    for result in tuning.results:
        title = f"{result.task} / {result.question}: {result.head.method}"
        lines = [_format_cost(result), *_format_metrics(result)]
        if fallback := tuning.version.spec.fallback:
            lines += _format_certificate(result, fallback)
        elif result.after:
            lines += _format_threshold(result, target_accuracy)
        print_section(f"{title}, from {result.n_labels} labels", lines + _format_notes(result))
        stdout.print()
    for question, count in tuning.too_few.items():
        line = f"{question}: unchanged. Its {count} labels do not give one wording"
        stdout.print(sanitize_text(f"{line} {MIN_STATES} states and two answers."))
    stdout.print("The metrics are on held-out states.")


def _get_metric_name(result: QuestionResult) -> str:
    return "accuracy" if result.labelled_by == "people" else "agreement"


def _format_cost(result: QuestionResult) -> str:
    cost = result.cost
    if result.method == "encoder head":
        return f"cost               no language model, in place of {cost.tokens_untuned} tokens"
    if cost.tokens:
        return f"cost               {cost.tokens} tokens, through all {cost.layers} layers"
    return (
        f"cost               0 tokens in place of {cost.tokens_untuned}, "
        f"and the state through {cost.layers} of {cost.layers_untuned} layers"
    )


def _format_metrics(result: QuestionResult) -> list[str]:
    before, after, baseline = result.before, result.after, result.majority_baseline
    if after is None or baseline is None:
        return [
            "No metrics or threshold: unconfirmed answers and uncertainty-sampled rows cannot "
            "measure a head. Label a random sample."
        ]

    def format_change(title: str, field: str, after_text: str = "") -> str:
        before_text = f"{getattr(before, field):.3f} -> " if before else ""
        return f"{title:<19}{before_text}{after_text or format(getattr(after, field), '.3f')}"

    accuracy = _format_estimate(after.accuracy, after.accuracy_interval)
    comparison = "" if after.accuracy_interval[0] > baseline else ", which is not clearly beaten"
    recalls = sort_by_recall(result.recalls)
    lines = [
        format_change(_get_metric_name(result), "accuracy", accuracy),
        f"majority baseline  {baseline:.3f}{comparison}",
        "recall             "
        + ", ".join(f"{r.option} {r.correct_count}/{r.row_count}" for r in recalls),
        format_change("calibration error", "calibration_error"),
        format_change("log loss", "log_loss"),
    ]
    if after.n < result.n_labels:
        lines.append(f"measured on        {after.n} of the labels, from {result.labelled_by}")
    if before and before.n < after.n:
        lines.append(f"The metrics before tuning are on a sample of {before.n}.")
    lines.append(f"{'compared':<28}{'rows':>6}{_get_metric_name(result):>11}{'log loss':>10}")
    for c in result.candidates:
        name = _METHOD_NAMES[c.method] + (" (chosen)" if c.method == result.method else "")
        lines.append(f"  {name:<26}{c.n:>6}{c.accuracy:>11.3f}{c.log_loss:>10.3f}")
    return [*lines, f"  {'the most frequent label':<26}{after.n:>6}{baseline:>11.3f}"]


def _format_certificate(result: QuestionResult, fallback: Fallback) -> list[str]:
    budget = f"an error budget of {100 * fallback.error_budget:g}%"
    if (certificate := result.certificate) is None:
        return [f"The held-out cases do not certify {budget}, so {fallback.name} always answers."]
    counts = f"{certificate.error_count} of {certificate.row_count} held-out cases"
    return [
        f"For {budget}, the head answers from a probability of {certificate.threshold:g}:",
        f"  coverage         {certificate.coverage:.3f}, and {fallback.name} answers the rest",
        f"  errors           {counts}, so at most {certificate.error_bound:.4f} of requests",
    ]


def _format_threshold(result: QuestionResult, target_accuracy: float) -> list[str]:
    from compass.evaluation.threshold import AUDIT_SIZE

    metric_name = _get_metric_name(result)
    target = f"{100 * target_accuracy:g}% {metric_name}"
    if (threshold := result.threshold) is None:
        return [f"These labels certify no threshold that gives {target} and misses no option."]
    low, high = threshold.check_interval
    accuracy = _format_estimate(threshold.accuracy, threshold.accuracy_interval)
    return [
        f"For {target}, accept a verdict whose probability is {threshold.at_least:g} or more:",
        f"  coverage         {_format_estimate(threshold.share, threshold.share_interval)}",
        f"  their {metric_name:<11}{accuracy}",
        f"  in a check of {AUDIT_SIZE}, expect {low:.3f} to {high:.3f}",
    ]


def _format_notes(result: QuestionResult) -> list[str]:
    from compass.tuning.dataset import MIN_LABELS_PER_OPTION

    lines = []
    if result.after and result.untestable_options:
        lines.append(
            f"Too rare to test, with under {MIN_TESTABLE_ROWS} rows, so no metric or threshold "
            f"holds for: {', '.join(result.untestable_options)}"
        )
    if result.unlabelled_options and result.method in ("bias", "head"):
        options = _format_options(result.unlabelled_options)
        lines.append(f"Never a label, so now seldom chosen: {options}")
    if result.unlabelled_options and result.method == "encoder head":
        options = _format_options(result.unlabelled_options)
        lines.append(f"Never a label, so known only by their text: {options}")
    if result.rare_options and result.method != "encoder head":
        lines.append(
            f"A state head, which costs no tokens, needs {MIN_LABELS_PER_OPTION} labels of "
            f"each option. These have fewer: {_format_options(result.rare_options)}"
        )
    if result.ignored_label_count:
        lines.append(f"Ignored {result.ignored_label_count} answers that nobody confirmed.")
    if result.replaces_head:
        lines.append("It replaces the base's head. The metrics before tuning are with no head.")
    return lines


def _format_options(options: list[str]) -> str:
    omitted_count = len(options) - _MAX_LISTED_OPTIONS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(options[:_MAX_LISTED_OPTIONS]) + suffix


def _format_estimate(value: float, interval: tuple[float, float]) -> str:
    return f"{value:.3f} ({interval[0]:.3f} to {interval[1]:.3f})"
