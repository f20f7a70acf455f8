"""`compass.decide_dataset`: adds answers to a `ray.data.Dataset`, as a lazy operator."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
from ray.data import Dataset

from compass.bulk.dataset.answerer import ChunkAnswerer
from compass.contract.request import Question
from compass.data.formats import parquet
from compass.data.formats.text import format_values
from compass.data.storage.table import Chunk
from compass.data.tables.base import BaseTable, EmptyTableError, Row
from compass.data.tables.options import InputOptions
from compass.data.tables.requests import RequestSource
from compass.deciders.pinned import PinnedModel
from compass.deciders.resolution import ModelReference
from compass.errors import UsageError
from deployments.ray_data.pool import ActorPool, resolve_latest

logger = logging.getLogger("compass")

_BATCH_ROWS = 1024


class DatasetTable(BaseTable):
    """Reading its rows executes the dataset. A pickled copy has only the columns."""

    path = "The dataset"

    def __init__(self, dataset: Dataset) -> None:
        if (schema := dataset.schema()) is None:
            raise EmptyTableError(f"{self.path} has no schema, since it has no rows.")
        self._dataset, self.columns, self.original_names = dataset, list(schema.names), {}

    def iter_rows(self) -> Iterator[Row]:
        tables = self._dataset.iter_batches(batch_size=None, batch_format="pyarrow")
        batches = (batch for table in tables for batch in table.to_batches(_BATCH_ROWS))
        return (Row(*pair) for pair in enumerate(parquet.convert_batches(batches, self.path), 1))

    def format_location(self, row: Row) -> str:
        return self.path

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_dataset"}


class DecideActor:
    def __init__(self, answerer: ChunkAnswerer) -> None:
        self._answerer = answerer

    def __call__(self, batch: pa.Table) -> pa.Table:
        return self._answerer.answer_chunk(Chunk(1, batch))[0]


def answer_dataset(
    dataset: Dataset,
    questions: Mapping[str, Question] | None,
    options: InputOptions,
    reference: ModelReference,
    allow_untuned: bool,
    actor_count: int | None,
    actor_cpus: int | None,
) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise UsageError(f"Expected a ray.data.Dataset (got {type(dataset).__name__}).")
    model = PinnedModel.from_reference(resolve_latest(reference))
    actors = ActorPool.from_cluster(model, actor_count, actor_cpus, spare_cpus=1)
    requests = RequestSource(DatasetTable(dataset), questions, options)
    if requests.states and (excluded := [field.name for field in requests.states.excluded_fields]):
        logger.warning("Not shown to the model: %s.", format_values(excluded))
    answerer = ChunkAnswerer(requests, model, allow_untuned)
    answerer.settings = actors.settings
    return actors.map_batches(dataset, DecideActor, answerer, _BATCH_ROWS)
