import pytest
import torch
from torch import nn

from compass.engine.linear import MergedLinear


@pytest.mark.parametrize("thread_count", [1, 2, 3, 4])
def test_sharding_across_threads_does_not_change_the_product(thread_count, monkeypatch):
    """Parallel workers have one thread each, so their other tests use a single shard."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    torch.manual_seed(0)
    layers, x = [nn.Linear(8, size, bias=False) for size in (4, 2)], torch.randn(5, 8)
    expected = tuple(layer(x) for layer in layers)
    torch.testing.assert_close(MergedLinear(*layers).project_each(x), expected)
