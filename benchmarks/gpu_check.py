"""Tests and times the GPU path beside Flide, and writes one Markdown report.

python -m benchmarks.gpu_check [--random-weights] [--report FILE]
python -m benchmarks.gpu_check --rehearse    # on a CPU, with a tiny model and another peer

The timed weights are always random. The exit status is 1 if a test or a check fails. A missed speed
target is only reported.
"""

import gc
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from importlib.metadata import version as get_release
from pathlib import Path

import numpy as np
import torch
import typer

from benchmarks import heads, kernel_profile, machine, scaling, throughput
from benchmarks.comparison import Comparison, print_header, print_row
from benchmarks.contenders import InProcess, OverHttp, start_server
from benchmarks.peers.flide import Flide
from benchmarks.peers.in_process import ForkedCache
from compass import Compass, Settings, hardware
from harness import cluster
from harness.workloads import WORKLOADS

REAL_VERSIONS = ("compass-2.0.0", "compass-1.4.0")
MIN_4B_MEMORY_GB = 75  # all contenders are loaded at once, so a smaller card gets the 0.8B shape
PROFILED_WORKLOADS = {"cuda": ["single", "ticket", "triage", "fan-out", "long"], "cpu": ["single"]}


class Tee:
    """Writes each line to the report as it is printed, so an interrupted run keeps its results."""

    def __init__(self, *files):
        self.files = files

    def write(self, text):
        for file in self.files:
            file.write(text)
        self.flush()

    def flush(self):
        for file in self.files:
            file.flush()


def start_command(stack, *arguments):
    """Start a Python module, and return a function that prints its output and returns success."""
    log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=log, stderr=log)
    stack.callback(lambda: process.poll() is None and cluster.kill_process_tree(process))

    def wait_for_command():
        status = process.wait()
        log.seek(0)
        print(f"\n`{' '.join(arguments)}` exited with {status}:\n\n```\n{log.read()[-6000:]}```")
        return status == 0

    return wait_for_command


def start_contenders(stack, version, device):
    """Start all of them concurrently. Return those in process, and those over HTTP."""
    is_gpu, servers = device == "cuda", {}
    if is_gpu:
        flide = Flide(version.spec.checkpoint, "cuda:0", hardware.select_dtype(device))
        stack.callback(flide.stop_process)
    with ThreadPoolExecutor(1) as executor:
        server = executor.submit(start_server, stack, version, Settings())
        start_time, compass = time.monotonic(), InProcess(Compass(version))
        print(f"- Compass loaded in {time.monotonic() - start_time:.0f} s.")
    servers["Compass, HTTP"] = server.result()
    if is_gpu:
        flide.wait_until_ready(compass.runner)
        servers["Flide, HTTP"] = OverHttp(flide, flide.pid, caches_state=False)
    peers = {"Flide": flide} if is_gpu else {"forked cache": ForkedCache(compass.runner)}

    engines = {"in process": compass.runner.engine.name}
    engines["server"] = server.result().server.list_models()[version.spec.name]["x_engine"]
    if set(engines.values()) != {expected := "graphs" if is_gpu else "forest"}:
        raise SystemExit(f"Expected engine={expected!r} everywhere, got {engines}.")
    print(f"- Every engine is `{expected}`.")
    return {"Compass": compass} | peers, servers


def print_targets(timings, http_timings, matmul_s, decision_rates):
    print_header("Target", "Measured", "Met")

    def print_target(description, value, minimum=0.0, maximum=float("inf")):
        bound = f"at least {minimum:g}" if minimum else f"at most {maximum:g}"
        is_met = minimum <= value <= maximum
        print_row(f"{description}: {bound}", f"{value:.2f}", "yes" if is_met else "**no**")

    peer = next(name for name in timings["triage"] if not name.startswith("Compass"))
    for name, results in timings.items():
        ratio = results[peer].compute_ratio(results["Compass"])
        print_target(f"{name}, {peer}'s time ÷ Compass's", ratio, minimum=1.15)
    if "triage" in matmul_s:
        triage = timings["triage"]["Compass"]
        ratio = sum(triage.seconds) / sum(triage.token_counts) / matmul_s["triage"]
        print_target("triage, Compass's time ÷ its matrix products'", ratio, maximum=1.45)
    single_ms = 1000 * np.median(http_timings["single"]["Compass, HTTP"].seconds)
    print_target("single over HTTP, median ms", single_ms, maximum=12)
    print_target("Decisions/s over HTTP", decision_rates["Compass, HTTP"], minimum=550)


def check_random_weights(device, shape, duration_s):
    """Return whether the tests passed."""
    rng, start_time = random.Random(), time.monotonic()
    names = list(WORKLOADS) if device == "cuda" else ["single", "ticket", "triage"]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        wait_for_tests = start_command(stack, "pytest", "-q", "tests/engine/test_gpu.py")
        version = machine.write_random_version(shape, directory)
        torch.cuda.empty_cache()
        contenders, servers = start_contenders(stack, version, device)
        print(f"- All contenders were ready after {time.monotonic() - start_time:.0f} s.")
        tests_passed = wait_for_tests()  # nothing else may use the GPU during the timings

        compass = contenders["Compass"]
        comparison = Comparison(compass.runner, names, duration_s)
        print("\n## In process")
        timings = comparison.compare_contenders(contenders)
        print("\n## Over HTTP, with the production config")
        http_timings = comparison.compare_contenders(servers)
        decision_rates = throughput.measure_servers(servers, device, 6 * duration_s)
        print("\n## State heads")
        heads.time_state_heads(version, compass.runner, rng)
        print("\n## Encoder heads, in the shape of MiniLM-L6")
        encoder_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        heads.time_encoder_heads(version, compass.runner, rng, encoder_directory)
        print("\n## Kernels")
        matmul_s = kernel_profile.profile_workloads(compass, PROFILED_WORKLOADS[device], rng)
        print("\n## Targets, which were set for the 4B shape on an H100 or H200")
        print_targets(timings, http_timings, matmul_s, decision_rates)
        if flide := contenders.get("Flide"):  # the float32 model needs its memory
            flide.stop_process()
        print("\n## Memory and precision")
        scaling.measure_growth(compass.compass, rng)
        scaling.measure_precision(compass.compass._model, rng)
    print(f"\nThis took {time.monotonic() - start_time:.0f} s.")
    return tests_passed


def check_real_weights(versions):
    """Return whether every version loaded and passed the packaged checks."""
    print("\n## Real weights")
    gc.collect()
    torch.cuda.empty_cache()
    with ExitStack() as stack:
        results = [start_command(stack, "compass", "eval", "--model", name)() for name in versions]
    return all(results)


def main(
    random_weights: bool = typer.Option(False, help="Skip the checks that download real weights."),
    real_version: list[str] = typer.Option(list(REAL_VERSIONS), help="Versions to check."),
    rehearse: bool = typer.Option(False, help="Run on a CPU, with a tiny model."),
    report: Path = Path("gpu-check.md"),
    seconds: float = typer.Option(1.0, help="For each workload and contender."),
):
    memory_gb = hardware.get_gpu_memory_gb()
    if bool(memory_gb) == rehearse:
        raise SystemExit(
            'This needs an NVIDIA GPU, or else --rehearse and CUDA_VISIBLE_DEVICES="".'
        )
    shape = "tiny" if rehearse else "Qwen3.5-4B" if memory_gb > MIN_4B_MEMORY_GB else "Qwen3.5-0.8B"
    with report.open("w") as file, redirect_stdout(Tee(sys.stdout, file)):
        print(f"# GPU check\n\n- {'CPU' if rehearse else torch.cuda.get_device_name()}")
        packages = "torch", "triton", "transformers", "flide"
        print("- " + ", ".join(f"{name} {get_release(name)}" for name in packages))
        print(f"- Random weights in the shape of {shape}")
        passed = check_random_weights("cpu" if rehearse else "cuda", shape, seconds)
        if not random_weights:
            passed &= check_real_weights(real_version)
    raise typer.Exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
