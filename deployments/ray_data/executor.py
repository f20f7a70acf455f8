"""Writes a dataset's parts as a Ray Data job: tasks read files, and model actors write parts.

Each Ray Data row is one pickled value, such as a whole part. An expected error travels as a value
too, so that the driver raises it with its own type and without Ray's traceback.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray
from ray import cloudpickle
from ray.data import DataContext, Dataset, ExecutionResources, TaskPoolStrategy

from compass.bulk.dataset.job import PartReader, PartWriter
from compass.bulk.summary import RunSummary
from compass.deciders.resolution import ModelReference
from compass.errors import CompassError, Unavailable
from deployments.ray_data import pool
from deployments.ray_data.pool import ActorPool

_COLUMN = "value"
_EXPECTED_ERRORS = (CompassError, OSError)
_MAX_INPUT_BLOCKS = 1000
_ACTORS_PER_READER = 4
_PREFETCH_BYTES_PER_ACTOR = 64 * 2**20
_BATCH_OPTIONS = {"batch_size": None, "batch_format": "pyarrow"}


class RayExecutor:
    def __init__(self, actor_count: int | None = None, actor_cpus: int | None = None) -> None:
        self._actor_count, self._actor_cpus = actor_count, actor_cpus

    def resolve_latest(self, reference: ModelReference) -> ModelReference:
        return pool.resolve_latest(reference)

    def map_items[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterable[R]:
        def map_batch(batch: pa.Table) -> Iterator[pa.Table]:
            return _map_values(lambda pair: [(pair[0], function(pair[1]))], batch)

        dataset = _create_dataset(list(enumerate(items))).map_batches(map_batch, **_BATCH_OPTIONS)
        results = dict(_iter_values(dataset))
        return [results[index] for index in range(len(items))]

    def write_parts(
        self, reader: PartReader, writer: PartWriter
    ) -> Iterator[tuple[int, RunSummary]]:
        actors = ActorPool.from_cluster(writer.answerer.model, self._actor_count, self._actor_cpus)
        actors = replace(actors, actor_count=min(actors.actor_count, len(reader.pending_indices)))
        writer.answerer.settings = actors.settings

        def read_parts(batch: pa.Table) -> Iterator[pa.Table]:
            return _map_values(reader.read_parts, batch)

        dataset = _create_dataset(reader.list_pending_files())
        dataset.context.execution_options.resource_limits = ExecutionResources.for_limits(
            object_store_memory=_PREFETCH_BYTES_PER_ACTOR * (actors.actor_count + 1)
        )
        # The actors may reserve every CPU, so the readers reserve none, and are limited in number.
        readers = TaskPoolStrategy(size=1 + actors.actor_count // _ACTORS_PER_READER)
        dataset = dataset.map_batches(read_parts, compute=readers, num_cpus=0, **_BATCH_OPTIONS)
        # A part takes far longer than its transfer, and a second in flight could idle other actors.
        return _iter_values(actors.map_batches(dataset, PartActor, writer, None, tasks_per_actor=1))


class PartActor:
    def __init__(self, writer: PartWriter) -> None:
        self._writer = writer

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        yield from _map_values(lambda part: [self._writer.write_part(part)], batch)


def _create_dataset(values: Sequence[Any]) -> Dataset:
    context = DataContext.get_current().copy()
    context.target_max_block_size = 1  # each value is its own block, and so its own task
    context.execution_no_progress_timeout_s = -1  # a part may take hours on a CPU
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    rows = [{_COLUMN: cloudpickle.dumps(value)} for value in values]
    with DataContext.current(context):
        return ray.data.from_items(rows, override_num_blocks=min(len(rows), _MAX_INPUT_BLOCKS))


def _map_values(function: Callable[[Any], Iterable[Any]], batch: pa.Table) -> Iterator[pa.Table]:
    try:
        for value in _decode_values(batch):
            yield from map(_encode_value, function(value))
    except _EXPECTED_ERRORS as error:
        yield _encode_value(error)


def _iter_values(dataset: Dataset) -> Iterator[Any]:
    try:
        for batch in dataset.iter_batches(prefetch_batches=0, **_BATCH_OPTIONS):
            yield from _decode_values(batch)
    except ray.exceptions.RayTaskError:  # a bug, whose traceback is needed
        raise
    except ray.exceptions.RayError as error:
        raise Unavailable(f"The Ray job failed: {' '.join(str(error).split())}") from None


def _encode_value(value: Any) -> pa.Table:
    return pa.table({_COLUMN: pa.array([cloudpickle.dumps(value)], pa.large_binary())})


def _decode_values(batch: pa.Table) -> Iterator[Any]:
    for scalar in batch[_COLUMN] if len(batch) else ():
        if isinstance(value := cloudpickle.loads(scalar.as_buffer()), _EXPECTED_ERRORS):
            raise value
        yield value
