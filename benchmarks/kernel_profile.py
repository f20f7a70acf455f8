"""Where a GPU's time goes in each workload."""

import re
from collections import Counter

from torch.profiler import ProfilerActivity, profile

from benchmarks.comparison import print_header, print_row
from benchmarks.contenders import TokenizedRequest
from harness.workloads import WORKLOADS, generate_requests

# A kernel belongs to the first category whose pattern matches its name.
CATEGORIES = {
    "Matrix products": r"nvjet|gemm|cutlass|matmul|splitK|aten::.*mm",
    "Delta rule": r"scan_kernel|output_kernel|kkt|solve|recompute_w_u",
    "Convolution": r"convolution",
    "Attention": r"attention",
    "Other": r"",
}
_ROUND_COUNT = 3


def profile_workloads(contender, workload_names, rng):
    """Return each workload's seconds per token in matrix products."""
    runner, matmul_s = contender.runner, {}
    is_gpu = runner.device == "cuda"
    print_header("Kernel ms", "Tokens", "All", *CATEGORIES)
    for workload_name in workload_names:
        rounds = [
            [
                TokenizedRequest.from_body(body, runner)
                for body in generate_requests(rng, WORKLOADS[workload_name], runner.context_tokens)
            ]
            for _ in range(_ROUND_COUNT)
        ]
        with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as run:
            for requests in rounds:
                contender(requests)
        totals_ms = Counter(dict.fromkeys(CATEGORIES, 0.0))
        for event in run.key_averages():
            category = next(c for c, pattern in CATEGORIES.items() if re.search(pattern, event.key))
            microseconds = event.self_device_time_total if is_gpu else event.self_cpu_time_total
            totals_ms[category] += microseconds / 1000 / _ROUND_COUNT
        token_count = sum(r.token_count for requests in rounds for r in requests) / _ROUND_COUNT
        cells = (f"{ms:.1f}" for ms in (totals_ms.total(), *totals_ms.values()))
        print_row(workload_name, f"{token_count:,.0f}", *cells)
        matmul_s[workload_name] = totals_ms["Matrix products"] / 1000 / token_count
    return matmul_s
