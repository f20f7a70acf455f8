"""Detects that a served head has come to exceed its error budget."""

import math

from pydantic import BaseModel, ConfigDict

_ODDS_RATIOS = (8.0, 2.0)
_ALARM_LEVEL = 8.0


class DriftDetector(BaseModel):
    """Two Bernoulli CUSUM charts on sampled requests: for a large excess, and for a small one.

    Each sums the log likelihood ratio of an error rate with a multiple of the budget's odds to the
    budget itself. While the error rate is within the budget, a chart's mean time to an alarm is at
    least exp(`_ALARM_LEVEL`) samples (Lorden's bound).
    """

    model_config = ConfigDict(frozen=True)

    statistics: tuple[float, ...] = (0.0,) * len(_ODDS_RATIOS)

    @property
    def is_suspect(self) -> bool:
        """Whether an error is recent, so that more requests should be sampled."""
        return self.statistics[0] > 0 or max(self.statistics) > _ALARM_LEVEL / 2

    @property
    def has_alarm(self) -> bool:
        return max(self.statistics) >= _ALARM_LEVEL

    def record_sample(self, is_error: bool, error_budget: float) -> DriftDetector:
        if not is_error and not any(self.statistics):
            return self
        statistics = (
            total + is_error * math.log(ratio) - math.log1p((ratio - 1) * error_budget)
            for total, ratio in zip(self.statistics, _ODDS_RATIOS, strict=True)
        )
        return DriftDetector(statistics=tuple(max(0.0, total) for total in statistics))
