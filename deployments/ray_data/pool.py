"""Sizes the pool of model actors: one for each GPU, or for each group of cores."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.data import ActorPoolStrategy, Dataset

from compass.contract.request import LATEST, is_jev_model
from compass.deciders.pinned import PinnedModel
from compass.deciders.resolution import ModelReference
from compass.errors import UsageError
from compass.runtime.settings import Settings
from compass.versions.version import LATEST_CANDIDATES, Version, find_version

_MAX_DEFAULT_CPUS = 4
_MIN_CPU_UTILIZATION = 0.75
# Ray's default is unlimited, and a batch that always crashes its process would never fail.
# A lost node consumes a retry every few seconds until Ray declares it dead, up to a minute later.
_MAX_TASK_RETRIES = 30


@dataclass(frozen=True)
class ActorPool:
    actor_count: int
    actor_cpus: int
    uses_gpu: bool = False

    @classmethod
    def from_cluster(
        cls,
        model: PinnedModel,
        actor_count: int | None,
        actor_cpus: int | None,
        spare_cpus: int = 0,
    ) -> ActorPool:
        """`spare_cpus` are left to the other operators of a pipeline."""
        for name, value in {"actors": actor_count, "actor_cpus": actor_cpus}.items():
            if value is not None and not (isinstance(value, int) and value >= 1):
                raise UsageError(f"`{name}=` should be an integer from 1 (got {value!r}).")
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if model.version is None:  # an actor is only an HTTP client
            pool = cls(max(1, sum(bool(node.get("CPU")) for node in nodes)), actor_cpus or 0)
        else:
            pool = plan_pool(nodes, _fits_gpus(model.version), actor_cpus, spare_cpus)
        return replace(pool, actor_count=actor_count or pool.actor_count)

    @property
    def settings(self) -> Settings:
        """Torch may detect a GPU that Ray has not assigned to the actor."""
        return Settings(device="cuda" if self.uses_gpu else "cpu")

    def map_batches(
        self,
        dataset: Dataset,
        actor_class: type,
        actor_argument: Any,
        batch_size: int | None,
        tasks_per_actor: int | None = None,
    ) -> Dataset:
        """Batches are Arrow tables. Ray sets an actor's `OMP_NUM_THREADS` to `actor_cpus`."""
        # The size is fixed: with one task for each actor, a pool that shrinks never grows again.
        strategy = ActorPoolStrategy(
            size=self.actor_count,
            max_tasks_in_flight_per_actor=tasks_per_actor,
        )
        with warnings.catch_warnings():  # Ray 2.61 has no other way to pass `max_task_retries`
            warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
            return dataset.map_batches(
                actor_class,
                fn_constructor_args=[actor_argument],
                batch_size=batch_size,
                batch_format="pyarrow",
                compute=strategy,
                num_cpus=self.actor_cpus,
                num_gpus=int(self.uses_gpu),
                max_task_retries=_MAX_TASK_RETRIES,
            )


def plan_pool(
    nodes: Sequence[Mapping[str, float]],
    uses_gpu: bool,
    actor_cpus: int | None = None,
    spare_cpus: int = 0,
) -> ActorPool:
    """`nodes` has the Ray resources of each node."""
    cpu_counts = sorted(int(node.get("CPU", 0)) for node in nodes)
    if actor_cpus and actor_cpus > cpu_counts[-1]:
        raise UsageError(f"`actor_cpus={actor_cpus}` exceeds the {cpu_counts[-1]} CPUs of a node.")
    if uses_gpu:
        return ActorPool(sum(int(node.get("GPU", 0)) for node in nodes), actor_cpus or 0, True)
    if not cpu_counts[-1]:  # an autoscaling cluster whose workers have not started
        return ActorPool(1, 1)
    cpu_counts[-1] -= spare_cpus
    for size in [actor_cpus] if actor_cpus else range(_MAX_DEFAULT_CPUS, 0, -1):
        count = sum(cpu_count // size for cpu_count in cpu_counts)
        if count and (actor_cpus or count * size >= _MIN_CPU_UTILIZATION * sum(cpu_counts)):
            return ActorPool(count, size)
    if actor_cpus:
        raise UsageError(f"`actor_cpus={actor_cpus}` leaves no CPU to read and write the dataset.")
    return ActorPool(1, 0)


def resolve_latest(reference: ModelReference) -> ModelReference:
    """Resolve `compass-latest` for the cluster's GPUs, which the driver may not have."""
    if reference.address or not (reference.model == LATEST or is_jev_model(reference.model)):
        return reference
    *preferred, fallback = map(find_version, LATEST_CANDIDATES)
    return replace(reference, model=next(filter(_fits_gpus, preferred), fallback))


def _fits_gpus(version: Version) -> bool:
    if not ray.cluster_resources().get("GPU"):
        return False
    from deployments.replica.gpus import select_gpu_fraction  # imports Ray Serve

    return select_gpu_fraction(version.spec.gpu_memory_gb) > 0
