"""The metadata that a version's application publishes, so that the ingress needs no list."""

from typing import Self

from compass.contract.listing import EncoderInfo
from compass.contract.request import StrictModel
from compass.contract.tuned import TunedQuestion
from compass.deciders.fallback import check_fallback_url
from compass.versions.version import Version
from deployments.config import VersionArgs
from deployments.encoder.build import compute_encoder_key

METADATA_DEPLOYMENT = "card"
_SPEC_FIELDS = {"name", "description", "release_date", "checkpoint", "revision"}


class FallbackMetadata(StrictModel):
    name: str
    url: str | None
    """As the entry names it."""
    digest: str | None
    """Of a local fallback."""
    error_budget: float


class VersionMetadata(StrictModel):
    name: str
    description: str
    release_date: str
    checkpoint: str
    revision: str | None
    on_gpu: bool
    on_demand: bool
    digest: str
    weights: str
    """Equal for versions whose replicas would hold the same weights, device and dtype."""
    is_head_only: bool
    """Whether any replica with the same `weights` may serve it."""
    tuned: list[TunedQuestion]
    state_head_keys: list[str]
    """The keys of the tuned questions that are answered from the state alone."""
    encoder: EncoderInfo | None = None
    encoder_key: str | None = None
    fallback: FallbackMetadata | None = None
    needs_model: bool = True
    """False for a cascade whose heads are all on the encoder."""

    @classmethod
    def from_version(cls, version: Version, args: VersionArgs, on_gpu: bool) -> Self:
        device, dtype = "cuda" if on_gpu else "cpu", args.settings.dtype
        if dtype:
            from compass import hardware  # imports torch, so only if the entry sets a dtype

            default_dtype = hardware.select_dtype(device, "bfloat16" if on_gpu else None)
            dtype = None if hardware.select_dtype(device, dtype) == default_dtype else dtype
        redacted = {} if args.show_questions else {"id": None, "question": None}
        spec, fallback = version.spec, None
        if spec.fallback:
            url = args.fallback_url if check_fallback_url(spec, args.fallback_url) else None
            fallback = FallbackMetadata(
                name=spec.fallback.name,
                url=url,
                digest=version.fallback_digest,
                error_budget=spec.fallback.error_budget,
            )
        needs_model = not fallback or not all(h.is_encoder_head for h in spec.heads.values())
        return cls(
            **version.spec.model_dump(mode="json", include=_SPEC_FIELDS),
            on_gpu=on_gpu,
            on_demand=args.on_demand,
            digest=version.digest,
            weights=f"{version.weights_key} {device} {dtype or 'default'}",
            is_head_only=needs_model and version.is_head_only and not args.has_dedicated_replicas,
            encoder=EncoderInfo(**spec.encoder.model_dump()) if spec.encoder else None,
            encoder_key=compute_encoder_key(spec.encoder, args.encoder) if spec.encoder else None,
            fallback=fallback,
            needs_model=needs_model,
            tuned=[entry.model_copy(update=redacted) for entry in version.tuned],
            state_head_keys=[key for key, head in version.spec.heads.items() if head.is_state_head],
        )
