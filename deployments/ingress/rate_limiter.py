"""Fixed-window rate limits for each tenant."""

import time
from collections.abc import Mapping

from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter

from compass.errors import RateLimited
from deployments.config import RateLimits
from deployments.ingress.auth import Tenant


class RateLimiter:
    """Tokens are counted after the response, so the request that crosses their limit is served."""

    def __init__(self) -> None:
        self._limiter = FixedWindowRateLimiter(MemoryStorage())
        self.configure_rates(RateLimits(), {})

    def configure_rates(self, default: RateLimits, by_name: Mapping[str, RateLimits]) -> None:
        """A field that is unset in `by_name` has its value in `default`."""
        self._default_rates = default
        self._rates_by_name = {
            name: default.model_copy(update=rates.model_dump(exclude_unset=True))
            for name, rates in by_name.items()
        }

    def admit_request(self, tenant: Tenant) -> None:
        rates = self._get_rates(tenant)
        for unit, amount, is_allowed in (
            ("tokens", rates.tokens_per_minute, self._limiter.test),
            ("requests", rates.requests_per_minute, self._limiter.hit),
        ):
            if amount and not is_allowed(limit := RateLimitItemPerMinute(amount), tenant.id, unit):
                reset_at = self._limiter.get_window_stats(limit, tenant.id, unit).reset_time
                message = f"This key exceeded its limit of {amount} {unit} per minute."
                raise RateLimited(message, retry_after_s=reset_at - time.time())

    def record_tokens(self, tenant: Tenant, token_count: int) -> None:
        if amount := self._get_rates(tenant).tokens_per_minute:
            self._limiter.hit(RateLimitItemPerMinute(amount), tenant.id, "tokens", cost=token_count)

    def _get_rates(self, tenant: Tenant) -> RateLimits:
        return self._rates_by_name.get(tenant.name, self._default_rates)
