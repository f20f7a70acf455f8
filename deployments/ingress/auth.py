"""Authentication by API key."""

import codecs
import hashlib
import hmac
import ipaddress
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from compass.errors import Unauthorized, UsageError
from deployments.config import KEY_NAME_PATTERN

logger = logging.getLogger("ray.serve")

KEYS_ENV, KEYS_FILE_ENV = "COMPASS_API_KEYS", "COMPASS_API_KEYS_FILE"
# Any printable text is a valid unnamed key, so no syntax could mark a name in those two sources.
NAMED_KEYS_ENV, NAMED_KEYS_FILE_ENV = "COMPASS_NAMED_API_KEYS", "COMPASS_NAMED_API_KEYS_FILE"
_NAMED_KEY = re.compile(rf"({KEY_NAME_PATTERN})[ \t]*:[ \t]*(\S.*)".encode())


class Tenant(NamedTuple):
    """The owner of one or more keys. Caches, rate limits and stored data are partitioned by it."""

    id: str = ""
    """A hex digest of `name`, or of an unnamed key. It must not appear in a log or a metric.

    It is empty on a server with no keys.
    """
    name: str = ""
    """Empty for an unnamed key."""

    @classmethod
    def from_name(cls, name: str) -> Tenant:
        """No key contains NUL, so the id differs from that of every unnamed key."""
        return cls(hashlib.sha256(b"name\0" + name.encode()).hexdigest(), name)


class ApiKeys:
    """Bearer keys from the environment and from files, compared by digest."""

    def __init__(self, host: str) -> None:
        self._files = {
            variable: Path(path)
            for variable in (KEYS_FILE_ENV, NAMED_KEYS_FILE_ENV)
            if (path := os.environ.get(variable))
        }
        self._entries = {
            variable: dict(enumerate(os.fsencode(value).replace(b",", b" ").split(), 1))
            for variable in (KEYS_ENV, NAMED_KEYS_ENV)
            if (value := os.environ.get(variable)) is not None
        }
        """The entries of each source, by line number in a file and by position in a variable."""
        self.is_required = bool(self._files) or any(self._entries.values())
        """Whether a caller needs a key. It stays true when a file's last key is removed."""
        if not self.is_required and self._entries:
            raise UsageError(f"{next(iter(self._entries))} is set, but contains no key.")
        if not self.is_required and not _is_loopback(host):
            raise UsageError(
                f"Compass listens on {host} only with API keys. Set {KEYS_ENV} or {KEYS_FILE_ENV}."
            )
        self._tenants, self._problems = _build_tenants(self._entries)
        if self._problems:
            raise UsageError(" ".join(self._problems))
        self.reload_keys()

    def reload_keys(self) -> None:
        """Read the key files again. One that raises `OSError` keeps its keys.

        An invalid line is logged and skipped, so that it cannot keep a revoked key valid.
        """
        read_error = None
        for variable, file in self._files.items():
            try:
                self._entries[variable] = _read_key_file(file)
            except OSError as error:
                read_error = error
        self._tenants, problems = _build_tenants(self._entries)
        if problems and problems != self._problems:
            logger.error("Some API keys are rejected. %s", " ".join(problems))
        self._problems = problems
        if read_error:
            raise read_error

    def authenticate_tenant(self, authorization: str) -> Tenant:
        if not self.is_required:
            return Tenant()
        if not self._tenants:
            sources = " or ".join(self._files)
            raise Unauthorized(f"Every request is rejected: {sources} has no valid UTF-8 key.")
        scheme, _, key = authorization.partition(" ")
        digest = hashlib.sha256(key.encode("latin-1").strip()).digest()
        matches = [expected for expected in self._tenants if hmac.compare_digest(digest, expected)]
        if scheme.lower() != "bearer" or not matches:
            problem = "is not valid" if authorization else "is missing"
            raise Unauthorized(f"The API key {problem}. Send it as `Authorization: Bearer KEY`.")
        return self._tenants[digest]


def _build_tenants(entries: dict[str, dict[int, bytes]]) -> tuple[dict[bytes, Tenant], list[str]]:
    """Return the tenant of each key's digest, and a message for each invalid entry.

    A key that is both named and unnamed is named. No message quotes an entry, which may be a key.
    """
    tenants, problems, ambiguous_digests = {}, [], set()
    for variable in (KEYS_ENV, KEYS_FILE_ENV):
        for key in entries.get(variable, {}).values():
            digest = hashlib.sha256(key).digest()
            tenants[digest] = Tenant(digest.hex())
    for variable, unit in ((NAMED_KEYS_ENV, "Entry"), (NAMED_KEYS_FILE_ENV, "Line")):
        for number, entry in entries.get(variable, {}).items():
            if not (match := _NAMED_KEY.fullmatch(entry)):
                problems.append(
                    f"{unit} {number} of {variable} should be NAME:KEY, where NAME matches "
                    f"{KEY_NAME_PATTERN}."
                )
                continue
            digest, name = hashlib.sha256(match[2]).digest(), match[1].decode()
            if tenants.get(digest, Tenant()).name not in ("", name):
                problems.append(f"{unit} {number} of {variable} gives a key a second name.")
                ambiguous_digests.add(digest)
            tenants[digest] = Tenant.from_name(name)
    return {d: tenant for d, tenant in tenants.items() if d not in ambiguous_digests}, problems


def _read_key_file(file: Path) -> dict[int, bytes]:
    """Read bytes, so that a decoding error cannot keep a revoked key valid."""
    content = file.read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"\0" in content:  # UTF-16, whose keys no header can carry
        return {}
    lines = enumerate(map(bytes.strip, content.splitlines()), 1)
    return {number: line for number, line in lines if line and not line.startswith(b"#")}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
