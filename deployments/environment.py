"""The environment that confines Ray to this machine. It must be set before Ray is imported.

`python -m deployments.environment COMMAND...` runs a command in it.
"""

import os
import stat
import sys
import tempfile
from pathlib import Path

NO_TELEMETRY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}

_LOOPBACK_ENV = {
    **NO_TELEMETRY_ENV,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds Ray's ports to loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

# Serve configs set these too, for clusters that are started in another environment.
WORKER_ENV = {
    "RAY_worker_niceness": "0",  # Ray's default of 15 starves requests on a busy machine
    "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": "deployments.patches.apply_patches",
}

_DEFAULT_ENV = {
    **WORKER_ENV,
    # Serve cannot use prestarted workers, which lack its runtime environment.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # On a busy machine the proxy exceeds Serve's 5 s timeout, and would be restarted repeatedly.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
}

# Unless the home directory has this file, Ray queries cloud metadata addresses at startup, even
# with usage statistics disabled.
_BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"

# A Unix socket's path is limited to 107 bytes, and Ray's sockets are in the temporary directory.
_LONGEST_SOCKET_PATH = "/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/dash_TaskEventsHead"
_MAX_TMPDIR_BYTES = 107 - len(_LONGEST_SOCKET_PATH)


def configure_environment() -> None:
    os.environ.update(_DEFAULT_ENV | dict(os.environ))
    confine_to_loopback()


def confine_to_loopback() -> None:
    """Set the part of the environment that is not specific to Ray Serve."""
    os.environ.update(_LOOPBACK_ENV)
    for name in ("TMPDIR", "RAY_TMPDIR"):
        if len(os.fsencode(os.environ.get(name, ""))) > _MAX_TMPDIR_BYTES:
            os.environ[name] = "/tmp"
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (`Path.home` raises for an unknown user)
    if not (home.is_dir() and os.access(home, os.W_OK)):
        home = _create_fallback_home(home)
    os.environ["HOME"] = str(home)
    if not (home / _BOOTSTRAP_FILE).exists():
        (home / _BOOTSTRAP_FILE).write_text("{}\n")


def _create_fallback_home(home: Path) -> Path:
    """Create a private directory to replace `home`, whose Ray token and cache stay in use."""
    fallback = Path(tempfile.gettempdir(), f"compass-home-{os.getuid()}")
    fallback.mkdir(mode=0o700, exist_ok=True)
    file_status = fallback.lstat()
    if file_status.st_uid != os.getuid() or file_status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise PermissionError(
            f"HOME={home} is not writable, and other users can access {fallback}. "
            "Set HOME to a writable directory."
        )
    for name, path in (("RAY_AUTH_TOKEN_PATH", ".ray/auth_token"), ("XDG_CACHE_HOME", ".cache")):
        if os.access(home / path, os.R_OK):
            os.environ.setdefault(name, str(home / path))
    print(f"HOME={home} is not writable; using {fallback} instead.", file=sys.stderr)
    return fallback


if __name__ == "__main__":
    try:
        configure_environment()
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        sys.exit(f"Error: {error}")
