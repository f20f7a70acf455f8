"""The columns that `compass run` adds to its input. No other module spells their names."""

from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import Any

from compass.contract.request import Question, format_content
from compass.contract.response import Answer
from compass.contract.tuned import Measured, TunedQuestion, find_tuned_question
from compass.data.formats.text import normalize_name
from compass.errors import CompassError

ANSWERS_COLUMN = "answers"
"""In JSON Lines: the API's answers, in place of the columns that are derived from them."""
ERROR_COLUMN = "compass_error"
PICKED_COLUMN = "compass_picked"
CONFIRMATION = "ok"
"""The correction that confirms the answer."""


class Suffix(StrEnum):
    """The columns of a question are named `ID_SUFFIX`."""

    ANSWER = "answer"
    SCORE = "score"
    PROBABILITY = "probability"
    CONFIDENCE = "confidence"
    CLEARS_THRESHOLD = "clears_threshold"
    CORRECTION = "correction"

    def get_column(self, question_id: str) -> str:
        return f"{question_id}_{self}"


JSON_LINES_SUFFIXES = (Suffix.CLEARS_THRESHOLD, Suffix.CORRECTION)
_ANSWER_SUFFIXES = {
    "noul": (Suffix.ANSWER, Suffix.PROBABILITY),
    "choice": (Suffix.ANSWER, Suffix.PROBABILITY, Suffix.CONFIDENCE),
    "score": (Suffix.ANSWER, Suffix.SCORE, Suffix.PROBABILITY, Suffix.CONFIDENCE),
}


class OutputSchema:
    """The columns for one set of questions, answered by a version with the heads `tuned`."""

    def __init__(
        self, questions: Mapping[str, Question], tuned: Sequence[TunedQuestion] = ()
    ) -> None:
        self.questions = questions
        self.thresholds: dict[str, Measured] = {}
        """The tuning metrics of each question that has a threshold."""
        self.column_types: dict[str, type] = {}
        for question_id, question in questions.items():
            self.column_types |= get_answer_types(question_id, question.type)
            head = find_tuned_question(tuned, question) if tuned else None
            if head and head.measured and head.measured.threshold is not None:
                self.thresholds[question_id] = head.measured
                self.column_types[Suffix.CLEARS_THRESHOLD.get_column(question_id)] = bool
            self.column_types[Suffix.CORRECTION.get_column(question_id)] = str
        self.column_types[ERROR_COLUMN] = str

    def build_cells(self, answers: Mapping[str, Answer] | CompassError) -> dict[str, Any]:
        """Return one row's value for every column. Corrections are None."""
        cells: dict[str, Any] = dict.fromkeys(self.column_types)
        if isinstance(answers, CompassError):
            return cells | {ERROR_COLUMN: str(answers)}
        for question_id, question in self.questions.items():
            cells |= build_answer_cells(question_id, answers[question_id], question)
            if question_id in self.thresholds:
                clears = answers[question_id].clears_threshold
                cells[Suffix.CLEARS_THRESHOLD.get_column(question_id)] = clears
        return cells


def get_answer_types(question_id: str, question_type: str) -> dict[str, type]:
    """Return the names and types of the columns that are derived from an answer."""
    suffixes = _ANSWER_SUFFIXES.get(question_type, ())
    return {s.get_column(question_id): str if s is Suffix.ANSWER else float for s in suffixes}


def build_answer_cells(
    question_id: str, answer: Answer, question: Question | None = None
) -> dict[str, Any]:
    values: list[Any] = [format_label(answer, question), answer.sureness]
    if answer.type == "score":
        values.insert(1, answer.score)
    if answer.type != "noul":
        values.append(answer.confidence)
    return dict(zip(get_answer_types(question_id, answer.type), values, strict=True))


def format_label(answer: Answer, question: Question | None = None) -> str:
    """Format the verdict as a label. Without `question`, a level's text comes from the legend."""
    if answer.type == "score":
        level = answer.verdict
        return format_content(question.options[level][1] if question else answer.legend[str(level)])
    if answer.type == "noul":
        return "yes" if answer.verdict else "no"
    return answer.verdict


def parse_column_name(column: str) -> tuple[str, Suffix | None]:
    """Split `ID_SUFFIX` into its parts. The suffix is None for any other name."""
    suffix = next((suffix for suffix in Suffix if column.endswith(f"_{suffix}")), None)
    return column.removesuffix(f"_{suffix}"), suffix


def is_json_lines_column(column: str) -> bool:
    return column in (PICKED_COLUMN, ERROR_COLUMN) or column.endswith(JSON_LINES_SUFFIXES)


def has_answer_columns(columns: Collection[str], question_id: str) -> bool:
    return all(s.get_column(question_id) in columns for s in (Suffix.ANSWER, Suffix.PROBABILITY))


def is_output(columns: Collection[str]) -> bool:
    """Whether `compass run` wrote `columns`. Users delete `compass_error` when it is empty."""
    return normalize_name(ERROR_COLUMN) in map(normalize_name, columns) or any(
        suffix is Suffix.CORRECTION and has_answer_columns(columns, question_id)
        for question_id, suffix in map(parse_column_name, columns)
    )
