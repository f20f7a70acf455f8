"""Reads and parses request bodies, within a limit on their total memory."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from starlette.requests import Request

from compass.contract.body import SMALL_BODY_BYTES, check_size, decompress_body
from compass.contract.limits import Limits
from compass.errors import Overloaded, Unavailable, UnsupportedEncoding, UsageError

Reserve = Callable[[int], None]
"""Sets the byte count that a request has reserved. Raises `Overloaded` if it does not fit."""

_GROWTH_FACTOR = 8  # of the output limit, between attempts to decompress a body


class BodyReader:
    """Small bodies are processed on the event loop, and large ones serially on one thread."""

    def __init__(self) -> None:
        self.last_byte_at = 0.0
        self._is_closed = False
        self._reserved_bytes = 0
        self._upload_timeouts: set[asyncio.Timeout] = set()
        # Parsing briefly needs several times a body's size. One thread bounds that peak.
        self._executor = ThreadPoolExecutor(1, "parse")

    def close(self) -> None:
        """Reject all further bodies, including those that are still being uploaded."""
        self._is_closed = True
        for timeout in self._upload_timeouts:
            if not timeout.expired():
                timeout.reschedule(asyncio.get_running_loop().time())

    @contextmanager
    def open_reservation(self, max_bytes: int) -> Iterator[Reserve]:
        """Yield a function that reserves part of `max_bytes` until the block exits.

        A body gets at most half of the remaining capacity, so large bodies cannot starve smaller
        ones. A small body always fits, and so does a large one if it is the only one.
        """
        reserved = 0

        def reserve_bytes(byte_count: int) -> None:
            nonlocal reserved
            if byte_count <= SMALL_BODY_BYTES:
                byte_count = 0
            other_bytes = self._reserved_bytes - reserved
            if other_bytes and byte_count > max(reserved, (max_bytes - other_bytes) // 2):
                raise Overloaded(
                    f"Other requests use {other_bytes} of max_bytes_in_flight={max_bytes}, which "
                    f"leaves too little for {byte_count} bytes."
                )
            self._reserved_bytes, reserved = other_bytes + byte_count, byte_count

        try:
            yield reserve_bytes
        finally:
            self._reserved_bytes -= reserved

    async def read_body(self, request: Request, limits: Limits, reserve: Reserve) -> bytes:
        """Return the raw body. Bytes are counted as they arrive, whatever `content-length` says."""
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise UnsupportedEncoding(
                "The body is multipart, which is how the SDKs send images, and images are not "
                "supported. Send JSON with no assets."
            )
        check_size(int(request.headers.get("content-length", 0)), limits)
        self._raise_if_closed()
        chunks, byte_count = [], 0
        timeout = asyncio.timeout(limits.deadline_s)
        self._upload_timeouts.add(timeout)
        try:
            async with timeout:
                async for chunk in request.stream():
                    self.last_byte_at = time.monotonic()
                    chunks.append(chunk)
                    byte_count += len(chunk)
                    check_size(byte_count, limits)
                    reserve(byte_count)
        except TimeoutError:
            self._raise_if_closed()
            raise UsageError(f"The upload exceeded deadline_s={limits.deadline_s:g}.") from None
        finally:
            self._upload_timeouts.remove(timeout)
        self._raise_if_closed()
        return b"".join(chunks)

    async def parse_body[T](
        self,
        parse: Callable[[bytes, Limits], T],
        body: bytes,
        encoding: str,
        limits: Limits,
        reserve: Reserve,
    ) -> T:
        encoding = encoding.strip().lower()
        if encoding not in ("", "identity"):
            body = await self._decompress_body(body, encoding, limits, reserve)
        return await self._run_by_size(len(body), parse, body, limits)

    async def _decompress_body(
        self, body: bytes, encoding: str, limits: Limits, reserve: Reserve
    ) -> bytes:
        """The decompressed size is unknown, so retry with a larger reservation until it fits."""
        capacity = max(len(body), SMALL_BODY_BYTES)
        while True:
            capacity = min(capacity, limits.max_body_bytes)
            reserve(capacity)
            output = await self._run_by_size(capacity, decompress_body, body, encoding, capacity)
            check_size(len(output), limits, "The decompressed body")
            if len(output) <= capacity:
                reserve(max(len(body), len(output)))
                return output
            capacity *= _GROWTH_FACTOR

    async def _run_by_size[T](self, byte_count: int, function: Callable[..., T], *args: Any) -> T:
        if byte_count <= SMALL_BODY_BYTES:
            return function(*args)
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *args)

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise Unavailable("This server is shutting down.")
