import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from compass.versions.version import find_version
from harness import cluster, tiny
from harness.tiny_encoder import write_encoder

# Parallel workers take groups with these prefixes first, so that they end together, on short ones.
LONGEST_GROUPS = ("cluster/test_docs", "engine/test_kernels", "test_accuracy", "server", "cluster/")

# Tolerances are for float32, which is not the default on a CPU that has native bfloat16.
os.environ["COMPASS_DTYPE"] = "float32"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory) -> Path:
    return tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_directory(tiny_checkpoint, tmp_path_factory) -> Path:
    """The version compass-0.0.1: random weights in the `verify` format."""
    directory = tmp_path_factory.mktemp("versions") / "compass-0.0.1"
    tiny.build_version(tiny_checkpoint, format="verify").write_directory(directory)
    return directory


@pytest.fixture(scope="session")
def tuned_directory(tiny_directory) -> Path:
    """compass-0.0.2: that version with a random state head for `tiny.TICKET`'s `team`."""
    directory = tiny_directory.with_name("compass-0.0.2")
    tiny.build_tuned_version(find_version(tiny_directory)).write_directory(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """The pinned source of a sentence encoder with random weights."""
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def shared_directory() -> Path:
    """Reference files next to the checkout, which a fresh clone does not have."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("../shared does not exist")
    return directory


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium is on PATH")
    expect.set_options(timeout=30_000)  # the default of 5 s is too short on a busy machine
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with (
        sync_playwright() as p,
        p.chromium.launch(executable_path=chromium, args=flags) as launched,
    ):
        yield launched


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Prepare what parallel workers share, before they start."""
    # A worker gets one core. Replicas set their own thread counts, so those threads must not spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    cluster.create_token_file()


def get_group(item) -> str:
    """One worker runs a whole group, so that its module or package fixtures are set up once."""
    path = item.path.relative_to(Path(__file__).parent)
    if path.parent.name == "ray_data":
        return path.parent.as_posix()
    return "server" if path.parts[0] == "server" else path.as_posix()


def get_group_rank(item) -> int:
    return [*map(get_group(item).startswith, LONGEST_GROUPS), True].index(True)


def pytest_collection_modifyitems(config, items):
    """Mark the tests that need a Ray cluster as slow, and schedule parallel workers."""
    for item in items:
        if get_group(item).startswith(("server", "cluster/")):
            item.add_marker(pytest.mark.slow)
    if hasattr(config, "workerinput"):
        items.sort(key=get_group_rank)
        for item in items:
            item.add_marker(pytest.mark.xdist_group(get_group(item)))
