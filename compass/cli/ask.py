"""`compass ask`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

from rich.progress_bar import ProgressBar
from rich.table import Table
from typer import Argument, Option

from compass.cli import options
from compass.cli.terminal import JsonFlag, print_json, sanitize_text, stdout
from compass.errors import CompassError, UsageError

if TYPE_CHECKING:
    from compass.contract.response import Answer
    from compass.contract.tuned import TunedQuestion

_BAR_WIDTH = 30


def ask(
    state: Annotated[str, Argument(help="The text to ask about, or - for standard input.")],
    question: Annotated[str | None, Argument(help="Yes or no, unless options follow.")] = None,
    option: Annotated[
        list[str] | None,
        Option("--option", "-o", help="An option of a choice: KEY or KEY=MEANING."),
    ] = None,
    level: Annotated[
        list[str] | None, Option("--level", "-l", help="A level of a score, lowest first.")
    ] = None,
    questions: options.Questions = None,
    model: options.Model = "compass-latest",
    url: options.Url = None,
    fallback_url: options.FallbackUrl = None,
    as_json: JsonFlag = False,
) -> None:
    """Ask about one state. Examples:

    \b
    compass ask "I was charged twice" "Is this about money?"
    compass ask "The app crashes" "Which team?" -o billing -o technical
    compass ask - --questions questions.yaml < ticket.txt
    """
    from compass.contract.body import parse_objects
    from compass.contract.limits import Limits
    from compass.contract.response import ANSWER_FLAG_HEADERS
    from compass.contract.tuned import find_tuned_question
    from compass.data.tables.questions import read_questions
    from compass.deciders.resolution import ModelReference

    if (question is None) == (questions is None) or (questions and (option or level)):
        raise UsageError("Give either a question after the state, or --questions FILE.")
    if questions:
        question_map = read_questions(questions)
    else:
        question_map = {"answer": _build_question(question, option, level)}
    body = {"state": sys.stdin.read() if state == "-" else state, "questions": question_map}
    request = parse_objects(body, Limits())
    decider = ModelReference.from_string(model, url, fallback_url).open_decider()
    [response] = decider.answer_each([request])
    if isinstance(response, CompassError):
        raise response
    if as_json:
        flags = {
            f"x_{flag}": [name for name, a in response.answers.items() if getattr(a, flag)]
            for flag in ANSWER_FLAG_HEADERS
        }
        print_json(response.model_dump(mode="json") | {k: ids for k, ids in flags.items() if ids})
        return
    for question_id, answer in response.answers.items():
        head = find_tuned_question(decider.tuned, request.questions[question_id])
        _print_answer(question_id, answer, _format_status(answer, head))
    summary = f"{response.model}, {response.usage.input_tokens} tokens"
    if fallback_tokens := response.usage.fallback_tokens:
        summary += f", of which its fallback read {fallback_tokens}"
    stdout.print(sanitize_text(summary), style="dim")


def _build_question(
    text: str | None, keys: list[str] | None, levels: list[str] | None
) -> dict[str, Any]:
    if keys and levels:
        raise UsageError("A question has --option or --level, not both.")
    if keys:
        pairs = [option.partition("=") for option in keys]
        criteria = {key: description or None for key, _, description in pairs}
        if len(criteria) < len(keys):
            raise UsageError("Two options have the same key.")
        return {"type": "choice", "instructions": text, "criteria": criteria}
    if levels:
        return {"type": "score", "instructions": text, "criteria": levels}
    return {"type": "noul", "instructions": text}


def _format_status(answer: Answer, head: TunedQuestion | None) -> str:
    """Return an empty string if the question has no threshold and was not escalated."""
    if answer.escalated:
        return ", escalated to the fallback"
    if not (head and head.measured) or (threshold := head.measured.threshold) is None:
        return ""
    if answer.sureness < threshold:
        return f", below its threshold of {threshold:g}"
    if head.has_gate and not answer.clears_threshold:
        return ", but the state is unfamiliar, so it does not clear its threshold"
    return f", clears its threshold of {threshold:g}"


def _print_answer(question_id: str, answer: Answer, status: str) -> None:
    if answer.type == "noul":
        verdict = "yes" if answer.verdict else "no"
        rows = [("yes", answer.noul), ("no", 1 - answer.noul)]
    elif answer.type == "choice":
        verdict = answer.verdict
        rows = sorted(answer.probabilities.items(), key=lambda row: -row[1])
    else:
        verdict = f"level {answer.verdict}, with a mean of {answer.score:.2f}"
        rows = [(f"{key} {answer.legend[key]}", p) for key, p in answer.probabilities.items()]
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for label, probability in rows:
        bar = ProgressBar(total=1, completed=probability, width=_BAR_WIDTH)
        table.add_row(sanitize_text(label), f"{probability:.3f}", bar)
    heading = f"{question_id}: {verdict} (sureness {answer.sureness:.2f}{status})"
    stdout.print(sanitize_text(heading), style="bold", soft_wrap=True)
    stdout.print(table)
