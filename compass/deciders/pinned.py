"""A model that is resolved once, and then opened in any number of processes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from compass.contract.tuned import TunedQuestion
from compass.deciders.base import Decider
from compass.deciders.remote import DEFAULT_CONCURRENCY
from compass.deciders.resolution import ModelReference
from compass.errors import Unavailable
from compass.runtime.settings import Settings
from compass.versions.version import Version, find_version


@dataclass(frozen=True)
class PinnedModel:
    """It is picklable, and holds no weights."""

    name: str
    version: Version | None
    """None for a model on a server."""
    tuned: list[TunedQuestion]
    decider_factory: Callable[..., Decider] = field(repr=False)
    """Takes `settings`. It may hold an API key."""

    @classmethod
    def from_reference(
        cls, reference: ModelReference, concurrency: int = DEFAULT_CONCURRENCY
    ) -> PinnedModel:
        if reference.address:
            key = reference.address.get_key() or None  # other nodes lack this environment
            factory = partial(reference.open_decider, key=key, concurrency=concurrency)
            decider = factory()
            return cls(decider.name, None, decider.tuned, factory)
        version = find_version(reference.model)
        reference = replace(reference, model=version)
        resolved = reference.resolve_model()
        return cls(resolved.name, version, resolved.tuned, reference.open_decider)

    def open_decider(self, settings: Settings = Settings()) -> Decider:
        decider = self.decider_factory(settings=settings)
        if decider.name != self.name:
            raise Unavailable(
                f"The model changed from {self.name} to {decider.name}. "
                "Stopped, so that the answers of two versions are not mixed."
            )
        return decider
