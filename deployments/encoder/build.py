"""Builds an encoder's deployment, as a part of any application that needs it."""

import hashlib

from ray import serve

from compass.versions.spec import Source
from deployments.config import EncoderArgs
from deployments.scaling import COMMON_OPTIONS, REPLICA_LOGGING, build_autoscaling_config

ENCODER_DEPLOYMENT = "encoder"


def compute_encoder_key(source: Source, args: EncoderArgs) -> str:
    """Deployments with equal keys are interchangeable, so the ingress starts only one of them."""
    pin = source.model_dump_json(include=set(Source.model_fields))
    return hashlib.sha256((pin + args.model_dump_json()).encode()).hexdigest()[:32]


def build_encoder(source: Source, args: EncoderArgs) -> serve.Application:
    """It has no replica until the ingress selects it for its key."""
    from deployments.encoder.deployment import EncoderReplica

    return serve.deployment(
        EncoderReplica,
        name=ENCODER_DEPLOYMENT,
        user_config={"key": compute_encoder_key(source, args)},
        ray_actor_options={"num_cpus": 0, "num_gpus": args.gpus},
        max_constructor_retry_count=2,
        logging_config=REPLICA_LOGGING,
        autoscaling_config=build_autoscaling_config(0, args.max_replicas, on_gpu=args.gpus > 0),
        **COMMON_OPTIONS,
    ).bind(source, args)
