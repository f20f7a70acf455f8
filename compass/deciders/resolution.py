"""Resolves the name of a model to a version in this process, or to a model on a server."""

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from compass.contract.limits import Limits
from compass.contract.listing import FallbackInfo
from compass.contract.request import LATEST, Request
from compass.contract.tuned import TunedQuestion, check_wording
from compass.deciders.address import ServerAddress
from compass.deciders.base import Decider
from compass.deciders.fallback import check_fallback_url
from compass.deciders.remote import DEFAULT_CONCURRENCY, RemoteDecider
from compass.errors import UsageError
from compass.runtime.settings import Settings
from compass.versions.version import Version, find_version


@dataclass(frozen=True)
class ResolvedModel:
    """The metadata of a model that exists. Only `open_decider` loads its weights."""

    name: str
    source: str
    """The user's reference to it, for reports."""
    identity: str
    """Distinguishes models with the same name: a version's digest, or a server's URL."""
    tuned: list[TunedQuestion]
    open_decider: Callable[[], Decider]
    weights_key: Hashable = None
    """Equal for local versions that can share one copy of their weights."""
    fallback: FallbackInfo | None = None
    """Of a cascade."""

    def check_wording(self, requests: Iterable[Request]) -> None:
        """Reject requests that reword one of the model's tuned questions."""
        questions = {
            (question_id, question.fingerprint): question
            for request in (requests if self.tuned else ())
            for question_id, question in request.questions.items()
        }
        for (question_id, _), question in questions.items():
            check_wording(self.tuned, {question_id: question})


@dataclass(frozen=True)
class ModelReference:
    model: str | Path | Version
    address: ServerAddress | None = None
    """None for a version to load in this process."""
    fallback_url: str | None = None
    """The server that a cascade in this process may call."""

    @classmethod
    def from_string(
        cls, text: str, url: str | None = None, fallback_url: str | None = None
    ) -> ModelReference:
        """Parse `MODEL` or `MODEL@URL`. `url` is the default server.

        The URL scheme distinguishes a server from the `@commit` of a hub id.
        """
        default = ServerAddress.from_url(url, is_default=True) if url is not None else None
        if match := re.fullmatch(r"([^@]*)@(https?://.*)", text, re.IGNORECASE):
            address = ServerAddress.from_url(match[2], is_default=False)
            if default and default.origin == address.origin:
                address = ServerAddress.from_url(match[2], is_default=True)
            return cls(match[1] or LATEST, address)
        if "://" in text:
            raise UsageError("Expected a model name, not a URL. For a server, write NAME@URL.")
        return cls(text, default, fallback_url)

    def resolve_model(self) -> ResolvedModel:
        """Query the server, or look up the version, without loading weights or importing torch."""
        if self.address:
            decider = RemoteDecider(self.address, str(self.model))
            metadata = decider.name, str(self), str(self.address), decider.tuned
            return ResolvedModel(*metadata, lambda: decider, fallback=decider.fallback)
        version = self._version
        check_fallback_url(version.spec, self.fallback_url)
        metadata = version.spec.name, str(self), version.digest, version.tuned
        fallback = version.spec.fallback
        info = FallbackInfo(**fallback.model_dump(exclude={"version"})) if fallback else None
        return ResolvedModel(*metadata, self.open_decider, version.weights_key, info)

    def find_fallback(self, fallback: FallbackInfo, url: str | None) -> ModelReference | None:
        """Return this cascade's `fallback`, or None if it is at a URL and `url` is None.

        Only the user's `url` is ever called, never the one that a version or a server gives.
        """
        if fallback.url:
            address = ServerAddress.from_url(url, is_default=False) if url else None
            return ModelReference(fallback.name, address) if address else None
        if self.address:
            return ModelReference(fallback.name, self.address)
        assert self._version.local_fallback
        return ModelReference(self._version.local_fallback)

    def open_decider(
        self,
        *,
        key: str | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        settings: Settings = Settings(),
        limits: Limits = Limits(),
    ) -> Decider:
        """Connect with `key` and `concurrency`, or load weights with `settings` and `limits`."""
        if self.address:
            return RemoteDecider(self.address, str(self.model), key=key, concurrency=concurrency)
        version = self._version  # an unknown model fails before the slow import
        from compass.deciders.local import LocalDecider

        return LocalDecider(version, settings, limits, self.fallback_url)

    @cached_property
    def _version(self) -> Version:
        return find_version(self.model)

    def __str__(self) -> str:
        name = self.model.spec.name if isinstance(self.model, Version) else self.model
        return f"{name} at {self.address}" if self.address else f"{name}, in process"
