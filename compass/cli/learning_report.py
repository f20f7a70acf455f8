"""The terminal output of `compass learning`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Literal

from compass.cli.terminal import print_json, print_section, sanitize_text, stdout

if TYPE_CHECKING:
    from compass.learning.control import LearningDirectory
    from compass.learning.status import Event, LearningStatus, QuestionStatus

type Change = Literal["paused", "resumed", "rolled_back", "deleted"]

_RECENT_POINT_COUNT = 20  # about 2,000 requests, as in the metrics
_KEY_CHARS = 12
_MAX_LISTED_EVENTS = 3
_NO_CHANGE_REASONS: dict[Change, str] = {
    "paused": "is active",
    "resumed": "is paused",
    "rolled_back": "has a head",
    "deleted": "exists",
}


def print_status(status: LearningStatus) -> None:
    summary = (
        f"Teacher: {status.teacher or 'none has answered yet'}. Error budget: "
        f"{100 * status.error_budget:g}%. Size: {status.size_bytes / 1e6:.1f} MB."
    )
    stdout.print(sanitize_text(summary), soft_wrap=True)
    if not status.questions:
        stdout.print("No question has recurred yet.")
    for question in status.questions:
        state = f"serving as {question.version}" if question.version else question.state
        stdout.print()
        print_section(f"{_format_name(question)}: {state}", _describe_question(question))


@contextmanager
def print_changes(control: LearningDirectory, change: Change, as_json: bool) -> Iterator[None]:
    """Print the questions that the block changed. A command skips those it does not apply to."""
    before = control.get_status().questions
    yield
    after = control.get_status().questions
    if change == "deleted":
        remaining = set(map(_get_identity, after))
        changed = [question for question in before if _get_identity(question) not in remaining]
    else:
        times = {event.time for question in before for event in question.events}
        changed = [
            question
            for question in after
            if any(event.kind == change and event.time not in times for event in question.events)
        ]
    if as_json:
        print_json({change: [q.model_dump(include={"id", "key", "key_name"}) for q in changed]})
        return
    lines = [f"{change.replace('_', ' ').capitalize()} {_format_name(q)}." for q in changed]
    for line in lines or [f"Nothing changed: no selected question {_NO_CHANGE_REASONS[change]}."]:
        stdout.print(sanitize_text(line), soft_wrap=True)


def _get_identity(question: QuestionStatus) -> tuple[str, str]:
    return question.key, question.key_name


def _format_name(question: QuestionStatus) -> str:
    key_name = f", key name {question.key_name}" if question.key_name else ""
    return f"{question.id} ({question.type} {question.key[:_KEY_CHARS]}{key_name})"


def _describe_question(question: QuestionStatus) -> list[str]:
    from compass.evaluation.metrics import compute_wilson_interval

    recent, lines = question.history[-_RECENT_POINT_COUNT:], []
    if request_count := sum(point.request_count for point in recent):
        coverage = sum(point.local_count for point in recent) / request_count
        lines.append(
            f"coverage {coverage:.1%} of the last {request_count:,} requests, "
            f"{question.request_count:,} in all"
        )
    if sampled_count := sum(point.sampled_count for point in recent):
        error_count = sum(point.error_count for point in recent)
        low, high = compute_wilson_interval(error_count, sampled_count)
        lines.append(
            f"audited error {error_count / sampled_count:.1%}: {error_count:,} of their "
            f"{sampled_count:,} samples (95% range {100 * low:.1f}-{high:.1%})"
        )
    if question.threshold is not None:
        lines.append(
            f"certified: threshold {question.threshold:g}, coverage "
            f"{question.certified_coverage:.1%}, error at most {question.error_bound:.1%}"
        )
    lines.append(f"{question.label_count:,} labels, {question.feedback_count:,} from feedback")
    if question.state != "paused":
        lines.append(
            f"{question.audit_count:,} of {question.required_audit_count:,} audits for the next "
            f"test, sampling {question.audit_rate:.1%} of requests"
        )
    return lines + list(map(_format_event, question.events[-_MAX_LISTED_EVENTS:]))


def _format_event(event: Event) -> str:
    text = f"{datetime.fromtimestamp(event.time):%Y-%m-%d %H:%M} {event.kind.replace('_', ' ')}"
    version = f": {event.version}" if event.version else ""
    return f"{text} at request {event.request_count:,}{version}"
