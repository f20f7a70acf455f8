"""The size of a Ray Data job's pool of model actors."""

import pytest

from compass.errors import UsageError
from deployments.ray_data.pool import ActorPool, plan_pool


@pytest.mark.parametrize(
    ("cpu_counts", "options", "expected"),
    [
        ([0, 16, 16], {}, ActorPool(8, 4)),
        ([1, 1], {}, ActorPool(2, 1)),
        ([2], {}, ActorPool(1, 2)),
        ([6, 6], {}, ActorPool(4, 3)),
        ([16], {"actor_cpus": 8}, ActorPool(2, 8)),
        ([4, 4], {"spare_cpus": 1}, ActorPool(2, 3)),
        ([1], {"spare_cpus": 1}, ActorPool(1, 0)),
    ],
)
def test_cores_are_divided_into_groups_that_fit_a_node(cpu_counts, options, expected):
    assert plan_pool([{"CPU": count} for count in cpu_counts], False, **options) == expected


def test_each_gpu_gets_an_actor():
    pool = plan_pool([{"CPU": 4}, {"CPU": 8, "GPU": 2}, {"CPU": 8, "GPU": 1}], uses_gpu=True)
    assert (pool.actor_count, pool.uses_gpu, pool.settings.device) == (3, True, "cuda")


@pytest.mark.parametrize("options", [{"actor_cpus": 5}, {"actor_cpus": 4, "spare_cpus": 1}])
def test_a_pool_that_would_never_finish_is_rejected(options):
    with pytest.raises(UsageError, match="actor_cpus"):
        plan_pool([{"CPU": 4}], False, **options)
