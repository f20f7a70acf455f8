"""Asks a model on another server, such as a cascade's fallback."""

from functools import cache

import httpx

from compass.contract.request import LATEST, Request
from compass.contract.response import Response
from compass.deciders import responses
from compass.deciders.address import ROUTE, ServerAddress
from compass.deciders.remote import PORTABLE_LATEST
from compass.errors import CompassError, Overloaded, RateLimited, Unavailable

_CONNECT_TIMEOUT_S = 10
_RETRYABLE_ERRORS = {429: RateLimited, 529: Overloaded}


async def ask_upstream(url: str, model: str, request: Request) -> Response:
    """Nothing is retried, and the caller sets the deadline. The key is the one for `url` alone."""
    address, client = _open_client(url)
    body = request.model_dump(exclude_unset=True)
    body["model"] = PORTABLE_LATEST if model == LATEST else model
    try:
        response = await client.post(address.build_url(ROUTE), json=body)
    except httpx.HTTPError as error:
        raise Unavailable(f"{model} cannot be reached: {type(error).__name__}.") from None
    if error_class := _RETRYABLE_ERRORS.get(response.status_code):
        delay_s = max(0.0, responses.parse_retry_after(response) or 1.0)
        raise error_class(f"{model} is busy ({response.status_code}).", delay_s)
    try:
        result = responses.parse_response(response, request, address)
    except CompassError:
        # It concerns this server's key or config. A 401 would blame the caller's own key.
        raise Unavailable(f"{model} returned {response.status_code} to this server.") from None
    if isinstance(result, CompassError):
        raise result
    return result


@cache
def _open_client(url: str) -> tuple[ServerAddress, httpx.AsyncClient]:
    address = ServerAddress.from_url(url, is_default=False)
    return address, httpx.AsyncClient(
        headers={"authorization": f"Bearer {key}"} if (key := address.get_key()) else {},
        timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
        trust_env=not address.is_localhost,
    )
