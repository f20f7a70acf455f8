"""Compass's parts of a Serve config: the ingress's `user_config`, and each version's `args`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from compass.contract.limits import Limits
from compass.contract.request import LATEST, StrictModel
from compass.deciders.resolution import ModelReference
from compass.errors import UsageError
from compass.runtime.settings import Settings
from compass.versions.encoders import DEFAULT_ENCODER
from compass.versions.spec import DEFAULT_ERROR_BUDGET, NAME_PATTERN

INGRESS_BUILDER = "deployments.build:ingress"
VERSION_BUILDER = "deployments.build:version"
KEY_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
LEARNER_BUILDER = "deployments.build:learner"
_ORIGIN_PATTERN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*\s]+")
_HOSTNAME_PATTERN = re.compile(r"[\w.-]+")
_REPLICA_FIELDS = {"gpus", "replicas", "max_replicas", "threads", "settings"}
_KeyName = Annotated[str, Field(pattern=f"^{KEY_NAME_PATTERN}$")]


def _normalize_origin(text: str) -> str:
    """Match a browser's `Origin` header: lower case, no trailing slash and no default port."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN_PATTERN.fullmatch(origin):
        raise ValueError(f"{text!r} should be an origin, such as https://app.example.com")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _normalize_hostname(text: str) -> str:
    """Drop the port, since a hostname that is trusted on one port is trusted on all."""
    hostname = re.sub(r":\d+$", "", text.lower())
    if hostname != "*" and not _HOSTNAME_PATTERN.fullmatch(hostname):
        raise ValueError(f"{text!r} should be a hostname, such as compass.example.com")
    return hostname


class RateLimits(StrictModel):
    """Limits for each key name or unnamed key. Every replica of the ingress counts separately."""

    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None


class IngressConfig(StrictModel):
    aliases: dict[str, str | list[str]]
    """A list resolves to its first version that has a GPU, or else to its last."""
    limits: Limits = Limits()
    rates: RateLimits = RateLimits()
    rates_by_name: dict[_KeyName, RateLimits] = Field(default_factory=dict)
    """Overrides fields of `rates` for a key name. A null removes that limit."""
    max_wait_s: PositiveFloat = 8.0
    """A request with a longer estimated queue time is rejected. The SDKs time out after 10 s."""
    max_bytes_in_flight: PositiveInt = 128 * 2**20
    """The limit on the total decompressed size of the large bodies that await a response."""
    allowed_origins: tuple[Annotated[str, AfterValidator(_normalize_origin)], ...] = ()
    """Web pages of these origins may call the server and read its responses."""
    allowed_hosts: tuple[Annotated[str, AfterValidator(_normalize_hostname)], ...] = ()
    """The domains by which a server with no keys may be reached, as behind a reverse proxy."""

    @model_validator(mode="after")
    def _validate_aliases(self) -> Self:
        if LATEST not in self.aliases:
            raise ValueError(f"aliases must include {LATEST}")
        for alias, target in self.aliases.items():
            if re.fullmatch(NAME_PATTERN, alias):
                raise ValueError(f"{alias} is a pinned name, so it cannot be an alias")
            if not target:
                raise ValueError(f"the alias {alias} names no version")
        return self


class EncoderArgs(StrictModel):
    """Versions share an encoder's replicas if they pin the same one, with equal args."""

    gpus: float = Field(default=0.0, ge=0, le=1)
    max_replicas: PositiveInt = 1
    threads: PositiveInt | None = None


class VersionArgs(StrictModel):
    version: str | dict[str, Any]
    """A catalogue name, a version directory, or the fields of a `version.json`."""
    on_demand: bool = False
    """Load at the first request, or when an alias targets this version."""
    gpus: float | Literal["auto"] = "auto"
    """A replica's GPU fraction. `auto` is what the version needs, or 0 if no GPU can hold it."""
    replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    threads: PositiveInt | None = None
    """By default a node's cores, divided by the maximum number of replicas on it."""
    settings: Settings = Settings()
    encoder: EncoderArgs = EncoderArgs()
    fallback_url: str | None = None
    """The server that a cascade may call."""
    show_questions: bool = False
    """Whether `/v1/models`, which every key can read, includes the text of its tuned questions."""

    @model_validator(mode="after")
    def _validate_resources(self) -> Self:
        if self.gpus != "auto" and not 0 <= self.gpus <= 1:
            raise ValueError(f"gpus={self.gpus} should be a fraction of one GPU, from 0 to 1")
        if self.max_replica_count < self.replicas:
            raise ValueError(f"max_replicas={self.max_replicas} is below replicas={self.replicas}")
        if self.settings.device:
            raise ValueError("settings.device cannot be set on a server, where gpus determines it")
        return self

    @property
    def has_dedicated_replicas(self) -> bool:
        return not self.model_fields_set.isdisjoint(_REPLICA_FIELDS)

    @property
    def max_replica_count(self) -> int:
        return self.max_replicas or self.replicas


class LearnerArgs(StrictModel):
    directory: str = Field(min_length=1)
    """On the head node."""
    teacher: str | None = None
    """A version with an entry, or `NAME@URL`. It overrides the ingress's `compass-latest`."""
    error_budget: float = Field(default=DEFAULT_ERROR_BUDGET, ge=0.001, le=0.25)
    encoder: str = DEFAULT_ENCODER
    """A catalogue name, a directory or a hub id."""
    encoder_args: EncoderArgs = EncoderArgs()
    max_bytes: int = Field(default=2 * 2**30, ge=16 * 2**20)
    max_age_days: PositiveFloat = 30.0
    max_questions: PositiveInt = 100
    training_niceness: int = Field(default=10, ge=0, le=19)
    """At 10, a fit gets about a tenth of a contended core, so a saturated server still learns."""

    @model_validator(mode="after")
    def _validate_teacher(self) -> Self:
        try:
            name, url = self.split_teacher()
        except UsageError as error:
            raise ValueError(str(error)) from None
        if name and not url and not re.fullmatch(NAME_PATTERN, name):
            raise ValueError(f"teacher={name!r} should be a pinned name, or NAME@URL")
        return self

    def split_teacher(self) -> tuple[str | None, str | None]:
        """Return its name and its URL. Both are None for the default."""
        if self.teacher in (None, LATEST):
            return None, None
        reference = ModelReference.from_string(str(self.teacher))
        return str(reference.model), str(reference.address.root) if reference.address else None
