"""Builds the learner's application: one learner, and the encoder that its heads need."""

from ray import serve

from compass.versions.encoders import pin_encoder
from deployments.config import LearnerArgs
from deployments.encoder.build import build_encoder
from deployments.learner.messages import LEARNER_DEPLOYMENT
from deployments.scaling import COMMON_OPTIONS, REPLICA_LOGGING

_HEAD_NODE = {"node:__internal_head__": 0.001}


def build_learner(args: LearnerArgs) -> serve.Application:
    """The learner always runs on the head node, so its directory can be on a local disk."""
    from deployments.learner.deployment import Learner

    source = pin_encoder(args.encoder)
    return serve.deployment(
        Learner,
        name=LEARNER_DEPLOYMENT,
        ray_actor_options={"num_cpus": 0, "resources": _HEAD_NODE},
        max_constructor_retry_count=2,
        health_check_period_s=2,
        logging_config=REPLICA_LOGGING,
        **COMMON_OPTIONS,
    ).bind(args, source, build_encoder(source, args.encoder_args))
