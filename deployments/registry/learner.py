"""Parses the learner's entry from the Serve controller's details."""

from contextlib import suppress
from typing import Any, NamedTuple

from compass.deciders.address import ServerAddress
from deployments.config import LEARNER_BUILDER, LearnerArgs
from deployments.learner.messages import LEARNER_DEPLOYMENT
from deployments.ray_internals import get_failure_reason
from deployments.registry.status import Status, parse_deployment


class LearnerEntry(NamedTuple):
    application: str
    teacher_name: str | None
    """None for the version that the ingress's own config makes latest."""
    teacher_url: str | None
    public_url: str | None
    """`teacher_url` without credentials, as a version stores it."""
    status: Status
    reason: str


def parse_learner(details: dict[str, Any]) -> LearnerEntry | None:
    """It is known before its application is built, so no request reaches the wrong teacher."""
    for name, app in details["applications"].items():
        config = app.get("deployed_app_config") or {}
        if config.get("import_path") != LEARNER_BUILDER or app["status"] == "DELETING":
            continue
        teacher_name = url = None
        with suppress(ValueError):  # then its build fails, with the reason
            teacher_name, url = LearnerArgs.model_validate(config.get("args")).split_teacher()
        public_url = str(ServerAddress.from_url(url, is_default=False)) if url else None
        reason = get_failure_reason(app)
        status: Status = "failed" if reason else "loading"
        if deployment := app["deployments"].get(LEARNER_DEPLOYMENT):
            status, reason, _ = parse_deployment(deployment, reason)
        return LearnerEntry(name, teacher_name, url, public_url, status, reason)
    return None
