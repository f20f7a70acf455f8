"""A replica's batcher: its health check and its threads."""

import asyncio
import threading
from unittest.mock import Mock

import pytest
import torch

from compass.contract.request import validate_request
from compass.errors import ModelError
from compass.runtime.model import Model
from compass.versions.version import find_version
from deployments.replica import batcher as module
from deployments.replica.startup import limit_openmp_threads
from harness import tiny

REQUEST = validate_request({"state": "s", "questions": tiny.TICKET})


@pytest.fixture
def components(tiny_directory, monkeypatch):
    """`@serve.batch` works only inside a replica, so here each item is a batch of its own."""

    def wrap_unbatched(run):
        async def submit_item(item):
            return (await run([item]))[0]

        return submit_item

    monkeypatch.setattr(module.serve, "batch", lambda **_: wrap_unbatched)
    model = Model(find_version(tiny_directory))
    return model, module.Batcher(model.runner, Mock())


def test_the_health_check_fails_only_while_the_device_is_broken(components, monkeypatch):
    model, batcher = components

    async def run_scenario():
        with monkeypatch.context() as patch:
            patch.setattr(
                model.runner.engine, "launch_batch", Mock(side_effect=RuntimeError("CUDA error"))
            )
            await batcher.run_request(model.prepare_request(REQUEST), 8)
            with pytest.raises(ModelError):
                await batcher.check_health()
        await batcher.check_health()

    asyncio.run(run_scenario())


def test_a_stalled_batch_fails_the_health_check(components, monkeypatch):
    (model, batcher), release, run = components, threading.Event(), components[0].runner.run_chunks
    monkeypatch.setattr(module, "_STALL_TIMEOUT_S", 0.01)
    monkeypatch.setattr(model.runner, "run_chunks", lambda chunks: release.wait(10) and run(chunks))

    async def run_scenario():
        stalled = asyncio.create_task(batcher.run_request(model.prepare_request(REQUEST), 8))
        await asyncio.sleep(0.1)
        with pytest.raises(RuntimeError, match="No batch completed"):
            await batcher.check_health()
        release.set()
        await stalled
        await batcher.check_health()

    asyncio.run(run_scenario())


def test_only_the_batch_thread_keeps_its_openmp_pool(components):
    (_, batcher), thread_count = components, torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        asyncio.run(batcher.run_dummy_batch(8))
        limit_openmp_threads()
        assert batcher._executor.submit(torch.get_num_threads).result() == 2
        assert asyncio.run(asyncio.to_thread(torch.get_num_threads)) == torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(thread_count)
