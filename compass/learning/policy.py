"""One question's schedule: its audit rate, when a head is tested, and at which significance level.

Traffic is divided into rounds. A round's audit rows certify its heads, and train only later rounds.
docs/learning.md states the guarantee, and derives it from three invariants:

1. The significance levels of all rounds sum to `SIGNIFICANCE_LEVEL`. A round that ends early
   forfeits the rest of its level, because its audit rows may have caused it to end.
2. The audit rate and the time of each test never depend on the content of the round's audit rows.
3. Neither do the training rows: see `trainer.select_training_rows`.
"""

from functools import lru_cache
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from compass.evaluation.budget import SIGNIFICANCE_LEVEL, compute_required_row_count
from compass.learning.drift import DriftDetector

MIN_SAMPLED_FRACTION = 0.02
"""At least this fraction of all requests are answered by a head and also sent to the teacher."""
_SUSPECT_SAMPLE_RATE = 0.5
_FIRST_ROUND_SHARE = 0.95
_OVERDUE_AUDIT_RATE = 0.1
_RENEWAL_ERROR_COUNT = 20
_MIN_RENEWAL_COVERAGE = 0.1
_MAX_PROMOTED_HEADS = 3


class Stage(NamedTuple):
    """It ends with a test, once the round's audit rows can certify with `error_count` errors."""

    error_count: int
    audit_rate: float
    significance_share: float


# At a budget of 2%, the first round's tests follow about 800, 1400, 2200, 3400 and 5400 requests.
# Auditing is free while the teacher answers anyway, and early rows serve every later test.
_LEARNING_STAGES = (
    Stage(4, 0.8, 0.09),
    Stage(7, 0.31, 0.15),
    Stage(9, 0.14, 0.22),
    Stage(10, 0.04, 0.27),
    Stage(11, 0.033, 0.27),
)


class Promotion(NamedTuple):
    head_id: int
    threshold: float
    coverage: float
    """On the audit rows that certified it."""
    error_bound: float


class Progress(BaseModel):
    """The state of one question. Example ids increase in the order of recording."""

    model_config = ConfigDict(frozen=True)

    error_budget: float
    round_index: int = 0
    stage_index: int = 0
    renewal_audit_rate: float | None = None
    """Set in a renewal round, which follows a finished one and has one test, on more audit rows."""
    carried_level: float = 0.0
    """The significance level of the previous test, if all of its thresholds passed."""
    is_overdue: bool = False
    """Whether traffic is so slow that audit rows might expire before the stage's test."""
    round_start_id: int = 0
    """Examples with greater ids belong to this round."""
    training_start_id: int = 0
    """Only examples with greater ids train. Earlier ones predate a drift or a teacher."""
    promotions: tuple[Promotion, ...] = ()
    """The heads that may be served. The last is the current one, and a rollback removes it."""
    detector: DriftDetector = DriftDetector()
    is_paused: bool = False

    @property
    def promotion(self) -> Promotion | None:
        return self.promotions[-1] if self.promotions else None

    @property
    def stage(self) -> Stage:
        if self.renewal_audit_rate:
            return Stage(_RENEWAL_ERROR_COUNT, self.renewal_audit_rate, 1.0)
        return _LEARNING_STAGES[self.stage_index]

    @property
    def stage_key(self) -> tuple[int, ...]:
        """It changes whenever a job that was loaded earlier becomes obsolete."""
        return self.round_index, self.stage_index, self.round_start_id

    @property
    def is_last_stage(self) -> bool:
        return bool(self.renewal_audit_rate) or self.stage_index == len(_LEARNING_STAGES) - 1

    @property
    def significance_level(self) -> float:
        """Of the next test."""
        return self._stage_level + self.carried_level

    @property
    def _stage_level(self) -> float:
        """The sum of 1 / (n * (n + 1)) over all n from 1 is 1."""
        index = self.round_index
        share = (1 - _FIRST_ROUND_SHARE) / (index * (index + 1)) if index else _FIRST_ROUND_SHARE
        return SIGNIFICANCE_LEVEL * share * self.stage.significance_share

    @property
    def required_audit_count(self) -> int:
        return _count_rows(self.error_budget, self._stage_level, self.stage.error_count)

    @property
    def training_sureness(self) -> float:
        """No head accepts a request below it, until a round's last test."""
        return round(1 / (1 + 4 * self.error_budget), 3)

    @property
    def audit_rate(self) -> float:
        return max(self.stage.audit_rate, _OVERDUE_AUDIT_RATE if self.is_overdue else 0.0)

    @property
    def sample_rate(self) -> float:
        """The probability that a request is sampled. Beyond the audit rate, it is only a probe.

        Probes detect drift and never certify, so their rate may depend on the audit's results.
        """
        if not self.promotion:
            return self.audit_rate
        suspect_rate = _SUSPECT_SAMPLE_RATE if self.detector.is_suspect else 0.0
        min_rate = min(1.0, MIN_SAMPLED_FRACTION / self.promotion.coverage)
        return max(self.audit_rate, min_rate, suspect_rate)

    def record_sample(self, is_error: bool) -> Self:
        """Update the drift detector with a sampled request, whether or not a head answered it."""
        if not self.promotion:
            return self
        return self.model_copy(
            update={"detector": self.detector.record_sample(is_error, self.error_budget)}
        )

    def finish_stage(
        self, promotions: tuple[Promotion, ...], has_passed_all: bool, last_example_id: int
    ) -> Self:
        """`has_passed_all` is whether every threshold down to `training_sureness` was certified."""
        progress = self.model_copy(update={"promotions": promotions[-_MAX_PROMOTED_HEADS:]})
        if self.is_last_stage:
            return progress._start_renewal(last_example_id)
        update = {
            "stage_index": self.stage_index + 1,
            "carried_level": self.significance_level if has_passed_all else 0.0,
            "is_overdue": False,
        }
        return progress.model_copy(update=update)

    def roll_back(self, last_example_id: int) -> Self:
        if len(self.promotions) <= 1:
            return self.restart(last_example_id, keeps_examples=True)
        update = {"promotions": self.promotions[:-1], "detector": DriftDetector()}
        return self.model_copy(update=update)._start_renewal(last_example_id)

    def restart(self, last_example_id: int, *, keeps_examples: bool = False) -> Self:
        """Return to the teacher. A round whose audit rows were never read keeps its level."""
        return type(self)(
            error_budget=self.error_budget,
            round_index=self.round_index + bool(self.stage_index or self.renewal_audit_rate),
            round_start_id=last_example_id,
            training_start_id=self.training_start_id if keeps_examples else last_example_id,
            is_paused=self.is_paused,
        )

    def _start_renewal(self, last_example_id: int) -> Self:
        coverage = max(self.promotion.coverage if self.promotion else 0.0, _MIN_RENEWAL_COVERAGE)
        update = {
            "round_index": self.round_index + 1,
            "stage_index": 0,
            "carried_level": 0.0,
            "is_overdue": False,
            "renewal_audit_rate": MIN_SAMPLED_FRACTION / coverage,
            "round_start_id": last_example_id,
        }
        return self.model_copy(update=update)


_count_rows = lru_cache(1024)(compute_required_row_count)
