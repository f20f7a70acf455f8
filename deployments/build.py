"""The application builders that a Serve config names. They run inside the cluster."""

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from compass.runtime.pipeline import Pipeline
from compass.versions.version import find_version, list_catalogue
from deployments.config import LearnerArgs, VersionArgs
from deployments.encoder.build import build_encoder
from deployments.learner.build import build_learner
from deployments.registry.metadata import METADATA_DEPLOYMENT, VersionMetadata
from deployments.replica.gpus import select_gpu_fraction
from deployments.scaling import COMMON_OPTIONS, REPLICA_LOGGING, build_autoscaling_config

_ROUTER_CLASS = "deployments.replica.router:AffinityRouter"


def ingress(args: dict[str, Any]) -> serve.Application:
    from deployments.ingress.deployment import Ingress

    if args:
        raise ValueError("The ingress takes no args. Its settings go in its user_config.")
    options = {
        "ray_actor_options": {"num_cpus": 0},
        "max_constructor_retry_count": 1,
        "logging_config": {"enable_access_log": False},
    }
    return serve.deployment(Ingress, name="ingress", **options, **COMMON_OPTIONS).bind()


def learner(args: LearnerArgs) -> serve.Application:
    return build_learner(args)


def version(args: VersionArgs) -> serve.Application:
    from deployments.replica.deployment import Replica

    model_version = find_version(args.version)
    spec = model_version.spec
    Pipeline.from_version(model_version)  # invalid encoder heads fail the build
    gpu_fraction = select_gpu_fraction(spec.gpu_memory_gb) if args.gpus == "auto" else args.gpus
    metadata = VersionMetadata.from_version(model_version, args, on_gpu=gpu_fraction > 0)
    model_deployment = serve.deployment(
        Replica,
        name=spec.name,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpu_fraction},
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER_CLASS),
        max_constructor_retry_count=2,
        logging_config=REPLICA_LOGGING,
        # If the GPU can hold both, a changed entry's new replicas start before its old ones stop.
        max_surge_percent=100 if gpu_fraction <= 0.5 else 0,
        **_build_scaling_options(args, metadata),
        **COMMON_OPTIONS,
    )
    root_deployment = serve.deployment(
        MetadataHolder,
        name=METADATA_DEPLOYMENT,
        user_config=metadata.model_dump(mode="json"),
        ray_actor_options={"num_cpus": 0},
        autoscaling_config={"min_replicas": 0, "max_replicas": 1},
    )
    # Every node has the catalogue. Any other version is serialized and sent to its replicas.
    version_or_name = args.version if args.version in list_catalogue() else model_version
    model = model_deployment.bind(version_or_name, args, metadata.on_gpu)
    encoder = build_encoder(spec.encoder, args.encoder) if spec.encoder else None
    return root_deployment.bind(model, encoder)


class MetadataHolder:
    """The root deployment of a version's application. It is never called, so it has no replica.

    The model's deployment cannot be the root, where HAProxy mode allows no custom router.
    """

    def __init__(self, model_handle: object, encoder_handle: object) -> None:
        pass


def _build_scaling_options(args: VersionArgs, metadata: VersionMetadata) -> dict[str, Any]:
    """A head-only version starts at zero replicas, and is scaled up only if it has no base."""
    starts_at_zero = args.on_demand or metadata.is_head_only or not metadata.needs_model
    if not starts_at_zero and args.max_replica_count == args.replicas:
        return {"num_replicas": args.replicas}
    if args.on_demand and args.replicas > 1:
        raise ValueError(f"on_demand requires replicas=1, got {args.replicas}. Use max_replicas.")
    bounds = 0 if starts_at_zero else args.replicas, args.max_replica_count
    return {"autoscaling_config": build_autoscaling_config(*bounds, metadata.on_gpu)}
