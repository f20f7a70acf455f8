"""Prepares a replica's process for a model: logging, threads and the device."""

import asyncio
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import ray

from compass.errors import Unavailable


def prepare_process(threads: int | None, max_replica_count: int, on_gpu: bool) -> str:
    """Return the device. Torch may detect a GPU that Ray has not assigned to this replica."""
    import torch

    logger = logging.getLogger("compass")
    logger.parent = logging.getLogger("ray.serve")
    logger.setLevel(logging.INFO)
    torch.set_num_threads(threads or _compute_thread_count(max_replica_count))
    if on_gpu and not ray.get_gpu_ids():
        raise Unavailable("Its entry's ray_actor_options omit num_gpus.")
    return "cuda" if on_gpu else "cpu"


async def load_in_thread[T](load: Callable[[], T]) -> T:
    """Use a short-lived thread, because Serve shares this event loop."""
    loader = ThreadPoolExecutor(1, "load")
    future = loader.submit(load)
    loader.shutdown(wait=False)
    return await asyncio.wrap_future(future)


def limit_openmp_threads() -> None:
    """Make torch single-threaded on this thread, and on any that has not used it yet.

    Each thread that uses torch gets its own OpenMP pool. With more workers than cores, OpenMP
    sleeps between operations, and a CPU batch takes up to 1.5 times as long. So only the
    batcher's thread, which has already run a batch, keeps its pool.
    """
    import torch

    torch.set_num_threads(1)


def _compute_thread_count(max_replica_count: int) -> int:
    """Divide this node's cores among its replicas. Ray's default gives torch one thread."""
    import torch

    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    ray_cpus = nodes[ray.get_runtime_context().get_node_id()]["Resources"].get("CPU") or math.inf
    core_count = min(ray_cpus, torch.cpu.get_capabilities()["num_physical_cores"])
    return max(1, int(core_count // math.ceil(max_replica_count / len(nodes))))
