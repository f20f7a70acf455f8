"""The summary of a finished run. The field names are those of `compass run --json`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from compass.bulk.results import RowResult
from compass.data.tables.output_schema import Suffix
from compass.data.tables.requests import RequestSource


@dataclass
class ThresholdCoverage:
    """How many answers to one question reached the version's threshold."""

    question: str
    threshold: float
    measure: str
    """`accuracy`, or `agreement` if the version was tuned on a model's labels."""
    target: float | None
    """The accuracy or agreement that `tune` chose the threshold for. It is not a measurement."""
    answered: int = 0
    cleared: int = 0


@dataclass
class RunSummary:
    output: str
    model: str
    rows: int
    resumed: int
    """Rows that were already in the resume file."""
    failed: int = 0
    to_ask_again: int = 0
    """Failed rows that the same command retries."""
    first_error: str | None = None
    input_tokens: int = 0
    seconds: float = 0.0
    """Excludes loading the model."""
    least_sure: str | None = None
    """The path of the uncertainty sample."""
    thresholds: list[ThresholdCoverage] = field(default_factory=list)

    def add_result(self, result: RowResult, requests: RequestSource) -> None:
        self.input_tokens += result.record.get("input_tokens", 0)
        if error := result.record.get("error"):
            self.failed += 1
            if self.first_error is None:
                self.first_error = f"{requests.format_location(result.row)}: {error['message']}"
            return
        for question_id, measured in result.schema.thresholds.items():
            measure = "agreement" if measured.labelled_by == "model" else "accuracy"
            coverage = self._get_coverage(
                question_id, measured.threshold or 0.0, measure, measured.threshold_accuracy
            )
            coverage.answered += 1
            coverage.cleared += result.cells[Suffix.CLEARS_THRESHOLD.get_column(question_id)]

    def count_results(
        self, results: Iterable[RowResult], requests: RequestSource
    ) -> Iterator[RowResult]:
        """Yield `results`, and add each."""
        for result in results:
            self.add_result(result, requests)
            yield result

    def add_part(self, part: RunSummary) -> None:
        """Add the counts of a dataset's next part."""
        self.resumed += part.resumed
        self.failed += part.failed
        self.to_ask_again += part.to_ask_again
        self.input_tokens += part.input_tokens
        self.first_error = self.first_error or part.first_error
        for other in part.thresholds:
            total = self._get_coverage(other.question, other.threshold, other.measure, other.target)
            total.answered += other.answered
            total.cleared += other.cleared

    def _get_coverage(
        self, question_id: str, threshold: float, measure: str, target: float | None
    ) -> ThresholdCoverage:
        for coverage in self.thresholds:
            if (coverage.question, coverage.threshold) == (question_id, threshold):
                return coverage
        self.thresholds.append(ThresholdCoverage(question_id, threshold, measure, target))
        return self.thresholds[-1]
