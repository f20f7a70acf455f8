"""Checks that the operator has named the server to which a cascade escalates."""

from compass.deciders.address import ServerAddress
from compass.errors import UsageError
from compass.versions.spec import VersionSpec


def check_fallback_url(spec: VersionSpec, fallback_url: str | None) -> ServerAddress | None:
    """Return the fallback's address, or None unless `spec` is a cascade to a server.

    A version directory may come from anyone, so its own URL never decides where states are sent.
    """
    if not (spec.fallback and spec.fallback.url):
        return None
    if fallback_url is None:
        raise UsageError(
            f"{spec.name} sends the questions that it is unsure of to {spec.fallback.name} at "
            f"{spec.fallback.url}. To allow that, pass that URL as `fallback_url=`."
        )
    return ServerAddress.from_url(fallback_url, is_default=False)
