"""Adds the learner's entry to a Serve config, and checks it before Ray starts."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from compass.contract.request import LATEST
from compass.deciders.resolution import ModelReference
from compass.errors import UsageError
from compass.learning.database import lock_directory
from compass.versions.encoders import pin_encoder
from compass.versions.version import find_version
from deployments.config import LEARNER_BUILDER, LearnerArgs
from deployments.launcher.default_config import (
    build_learner_entry,
    build_version_entry,
    resolve_version_args,
)

_LOCK_TIMEOUT_S = 10  # a killed server's learner takes a few seconds to exit


def has_remote_teacher(args: dict[str, Any]) -> bool:
    return ModelReference.from_string(args.get("teacher", LATEST)).address is not None


def add_learner(config: dict[str, Any], args: dict[str, Any]) -> None:
    """A local teacher that has no entry gets one."""
    applications, args = config["applications"], dict(args)
    if any(application["import_path"] == LEARNER_BUILDER for application in applications):
        raise UsageError("The config already has a learner. Pass that or --learn, not both.")
    names = {application.get("name") for application in applications}
    if args.get("teacher", LATEST) not in {LATEST, *names} and not has_remote_teacher(args):
        if find_version(args["teacher"]).spec.fallback:
            raise UsageError(f"{args['teacher']} is a cascade, so it cannot be a teacher.")
        args["teacher"], version_args = resolve_version_args(args["teacher"])
        if args["teacher"] in names:
            raise UsageError(f"The config already has an entry named {args['teacher']}.")
        applications.append(build_version_entry(args["teacher"], version_args))
    args["directory"] = str(Path(args["directory"]).expanduser().resolve())
    applications.append(build_learner_entry(**args))


def check_learner(config: dict[str, Any]) -> None:
    """It also creates the learning directory."""
    entries = [a for a in config["applications"] if a["import_path"] == LEARNER_BUILDER]
    if len(entries) > 1:
        raise UsageError(f"The config has {len(entries)} learners. Expected at most one.")
    for entry in entries:
        try:
            args = LearnerArgs.model_validate(entry.get("args") or {})
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, ["args", *first_error["loc"]]))
            message = f"The learner's {location} is invalid: {first_error['msg']}."
            raise UsageError(message) from None
        pin_encoder(args.encoder)
        lock_directory(Path(args.directory).expanduser(), _LOCK_TIMEOUT_S).release()
