"""The Serve options that Compass's deployments have in common."""

from typing import Any

_INFINITE_DELAY_S = 1e9

COMMON_OPTIONS: dict[str, Any] = {
    # Compass sheds load itself, with a JSON error. Ray's limit would only queue requests.
    "max_ongoing_requests": 10_000,
    "graceful_shutdown_timeout_s": 130,
    "graceful_shutdown_wait_loop_s": 0.5,
}
# At INFO, Serve formats a log line for each call, even if it then drops it.
REPLICA_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}


def build_autoscaling_config(min_replicas: int, max_replicas: int, on_gpu: bool) -> dict[str, Any]:
    """A deployment that has started never returns to zero replicas."""
    return {
        "min_replicas": min_replicas,
        "max_replicas": max_replicas,
        "target_ongoing_requests": 32 if on_gpu else 3,
        "upscale_delay_s": 5 if max_replicas > 1 else 0,
        "metrics_interval_s": 2,
        "look_back_period_s": 10,
        "downscale_to_zero_delay_s": _INFINITE_DELAY_S,
    }
