"""Atomic file replacement that never widens permissions."""

import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

PRIVATE_MODE = 0o600


@contextmanager
def write_atomically(target: Path, sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield a private temporary file, which replaces `target` if the block succeeds.

    An existing `target` keeps its permissions. A new one is no more permissive than any of the
    `sources`, whose content it includes. A symbolic link is followed.
    """
    target = target.resolve()
    temp_path = target.with_name(f"{target.name}.resume.tmp")
    mode = _create_private_file(temp_path)
    try:
        yield temp_path
        if target.exists():
            mode = _copy_ownership(target, temp_path)
        else:
            for source in sources:
                mode &= get_max_mode(source.stat(), temp_path.stat().st_gid)
        with temp_path.open("r+b") as file:
            os.fsync(file.fileno())
        with suppress(PermissionError):  # some file systems do not support modes
            temp_path.chmod(mode)
        temp_path.replace(target)
    finally:
        temp_path.unlink(missing_ok=True)


def _create_private_file(path: Path) -> int:
    """Return the default mode of a new file in that directory, after umask and default ACLs."""
    path.unlink(missing_ok=True)
    path.touch(0o666, exist_ok=False)
    default_mode = stat.S_IMODE(path.stat().st_mode)
    path.unlink()  # chmod would not revoke a descriptor that another user has already opened
    path.touch(PRIVATE_MODE, exist_ok=False)
    return default_mode


def get_max_mode(source: os.stat_result, group_id: int) -> int:
    """Return the widest mode that adds no readers to a copy of `source` owned by `group_id`."""
    excludes_group = source.st_gid != group_id and not source.st_mode & stat.S_IROTH
    return PRIVATE_MODE if excludes_group else source.st_mode | PRIVATE_MODE


def _copy_ownership(source: Path, destination: Path) -> int:
    """Copy the owner and ACL of `source`, and return the mode to set on `destination`."""
    status = source.stat()
    try:
        if os.name == "posix":
            os.chown(destination, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        shutil.copystat(source, destination)
    except OSError:
        return stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG  # the group would be a different one
    destination.touch()  # copystat also copied the timestamps
    return stat.S_IMODE(status.st_mode)
