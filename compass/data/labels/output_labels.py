"""The labels in an output of `compass run`: its answers, and human corrections of them."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from compass.contract.response import get_distribution
from compass.data.formats.text import format_cell, is_blank, normalize_name
from compass.data.labels.parser import LabelParser, is_same_label, is_true
from compass.data.tables.base import Row
from compass.data.tables.output_schema import CONFIRMATION, PICKED_COLUMN, Suffix
from compass.data.tables.previous_output import PreviousOutput
from compass.data.tables.requests import RequestSource
from compass.errors import UsageError


class OutputLabels:
    """Reads `output` with the questions of `requests`. By default it is their own input."""

    def __init__(self, requests: RequestSource, output: PreviousOutput | None = None) -> None:
        self._requests, self._output = requests, output or requests.previous
        self._correction_columns = self._output.columns_by_suffix[Suffix.CORRECTION]

    def get_soft_label(self, row: Row, parser: LabelParser) -> list[float] | None:
        """Return the model's distribution, if it answered with this question's options.

        A flat table has only the answer's probability, so the other options share the rest evenly.
        """
        output, question_id = self._output, parser.question_id
        option_count = len(parser.question.options)
        with suppress(UsageError, ValueError, KeyError):
            if answer := output.parse_nested_answer(row, question_id):
                answer_size = 2 if answer.type == "noul" else len(answer.probabilities)
                is_compatible = (answer.type, answer_size) == (parser.question.type, option_count)
                return get_distribution(parser.question, answer) if is_compatible else None
            if not is_blank(label := output.get_cell(row, question_id, Suffix.ANSWER)):
                index = parser.parse_index(label)
                text = format_cell(output.get_cell(row, question_id, Suffix.PROBABILITY))
                probability = min(1.0, max(1 / option_count, _parse_probability(text)))
                remainder = min(probability, (1 - probability) / max(1, option_count - 1))
                return [probability if i == index else remainder for i in range(option_count)]
        return None

    def get_correction(self, row: Row, question_id: str, parser: LabelParser | None) -> Any:
        """Return the correction cell. `ok` becomes the answer, unless `ok` is itself a label."""
        value = self._output.get_cell(row, question_id, Suffix.CORRECTION)
        is_confirmation = normalize_name(format_cell(value)) == CONFIRMATION
        if is_confirmation and not (parser and parser.find_matches(value)):
            return self._output.get_answer_label(row, question_id)
        return value

    def get_corrections(self, row: Row) -> dict[str, Any]:
        """Return the corrections by question id. For an unknown question, `ok` stays as it is."""
        return {
            question_id: self.get_correction(row, question_id, parser)
            if parser
            else self._output.get_cell(row, question_id, Suffix.CORRECTION)
            for question_id, parser in self._list_corrected_questions(row)
        }

    def is_picked(self, row: Row) -> bool:
        """Whether `row` was labelled because its answer was uncertain or wrong."""
        is_marked = self._output.columns or self._requests.log
        columns = self._output.table.find_columns(PICKED_COLUMN) if is_marked else ()
        if any(is_true(row.cells.get(column)) for column in columns):
            return True
        return bool(self._list_corrected_questions(row)) and self.has_only_errors

    @cached_property
    def has_only_errors(self) -> bool:
        """Whether some answers are corrected and none is confirmed."""
        has_corrections = False
        for row in self._output.table.iter_rows() if self._correction_columns else ():
            for question_id, parser in self._list_corrected_questions(row):
                answer = self._output.get_answer_label(row, question_id)
                if is_same_label(self.get_correction(row, question_id, parser), answer, parser):
                    return False
                has_corrections = True
        return has_corrections

    def _list_corrected_questions(self, row: Row) -> list[tuple[str, LabelParser | None]]:
        """Return each corrected question's id, and its parser if the question is known."""
        columns = self._correction_columns.items()
        corrected: dict[str, tuple[str, LabelParser | None]] = {
            column: (q, None) for q, column in columns if not is_blank(row.cells.get(column))
        }
        for question_id, question in self._requests.get_questions(row).items() if corrected else ():
            if (column := self._output.find_column(question_id, Suffix.CORRECTION)) in corrected:
                corrected[column] = question_id, LabelParser(question_id, question)
        return list(corrected.values())


def _parse_probability(text: str) -> float:
    """A spreadsheet may have saved 0.93 as `0,93` or `93%`."""
    number = float(text.replace(",", ".").removesuffix("%"))
    return number / 100 if text.endswith("%") else number
