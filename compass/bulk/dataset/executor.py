"""Where the parts of a dataset are computed: in this process, or on Ray Data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import distribution
from typing import Any, Protocol

from compass.bulk.dataset.job import PartReader, PartWriter
from compass.bulk.summary import RunSummary
from compass.deciders.resolution import ModelReference


class Executor(Protocol):
    def resolve_latest(self, reference: ModelReference) -> ModelReference:
        """Resolve `compass-latest` for the executor's hardware."""

    def map_items[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterable[R]:
        """Return the results in the order of `items`."""

    def write_parts(
        self, reader: PartReader, writer: PartWriter
    ) -> Iterator[tuple[int, RunSummary]]:
        """Write the pending parts, and yield the index and summary of each, in any order."""


class LocalExecutor:
    def resolve_latest(self, reference: ModelReference) -> ModelReference:
        return reference

    def map_items[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterable[R]:
        return map(function, items)

    def write_parts(
        self, reader: PartReader, writer: PartWriter
    ) -> Iterator[tuple[int, RunSummary]]:
        for file_index in reader.list_pending_files():
            yield from map(writer.write_part, reader.read_parts(file_index))


def load_ray_function(name: str) -> Callable[..., Any]:
    """Ray code is registered as entry points, so that the library does not depend on it."""
    [entry_point] = distribution("compass").entry_points.select(group="compass.ray", name=name)
    function: Callable[..., Any] = entry_point.load()
    return function
