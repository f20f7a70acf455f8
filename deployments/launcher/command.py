"""The `compass serve` command, which `pyproject.toml` registers as an entry point."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from compass.errors import UsageError

# These go to Ray's log files but not to the terminal. Any slow start logs the last three.
_FILTERED_LOG_PATTERNS = (
    "^INFO ",
    "Cannot deregister autoscaling state",
    "replicas that have taken more than",
    "^This may be caused by a slow __init__",
    "Failed to get queue length",
)


def serve(
    host: Annotated[
        str | None, Option(help="Default: 127.0.0.1. Any other needs COMPASS_API_KEYS.")
    ] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: 8000.")] = None,
    model: Annotated[
        str | None, Option(help="Serve only this version name, version directory or hub id.")
    ] = None,
    config: Annotated[Path | None, Option(help="A Serve config. Default: the catalogue.")] = None,
    learn: Annotated[
        Path | None, Option(help="Record recurring questions in this directory, and learn them.")
    ] = None,
    teacher: Annotated[
        str | None, Option(help="With --learn: a version, or NAME@URL. Default: compass-latest.")
    ] = None,
    error_budget: Annotated[
        float | None,
        Option(help="With --learn: the fraction of answers that may differ. Default: 0.02."),
    ] = None,
    encoder: Annotated[
        str | None, Option(help="With --learn: english (default), multilingual, or a checkpoint.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the ready line as JSON.")] = False,
) -> None:
    """Serve POST /v1/systemone and the playground, until Ctrl-C or SIGTERM. Example:

    compass serve --port 8080 --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    options: dict[str, Any] = {"model": model, "host": host, "port": port, "as_json": as_json}
    options["config_file"] = str(config) if config else None
    args = {"teacher": teacher, "error_budget": error_budget, "encoder": encoder}
    args = {name: value for name, value in args.items() if value is not None}
    if learn:
        options["learner_args"] = args | {"directory": str(learn)}
    elif args:
        raise UsageError(f"--{next(iter(args)).replace('_', '-')} needs --learn DIRECTORY.")
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "|".join(_FILTERED_LOG_PATTERNS))
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")
    # Replace this process, because Ray reads its environment when it is imported.
    python = [sys.executable, "-P", "-m"]
    launcher = [*python, "deployments.launcher", json.dumps(options)]
    os.execv(sys.executable, [*python, "deployments.environment", *launcher])
