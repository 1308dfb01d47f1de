"""Receiving and sending bodies, which must keep moving."""

import asyncio

from aiohttp import web

from splinterjax.service.server.admission import RefusalError
from splinterjax.service.server.connections import IDLE_SECONDS
from splinterjax.service.wire import FRAME_BYTES, MEDIA_TYPE, pieces_of

# A body gets a grace period, and then must move at this rate on average.
_GRACE_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 2**16


def _deadline(began: float, moved: int) -> float:
    return began + _GRACE_SECONDS + moved / _SLOWEST_BYTES_PER_SECOND


def declared_length(request: web.Request, limit: int) -> int:
    """The length of a body that is still unread, unless it has over `limit` bytes of arrays."""
    if (length := request.content_length) is None:
        raise RefusalError(411, "A request must state its Content-Length.")
    if length > limit + FRAME_BYTES:
        raise RefusalError(413, f"The body has {length:,} bytes, over the limit of {limit:,}.")
    return length


async def receive(request: web.Request) -> bytes:
    """The whole body."""
    pieces, size, began = [], 0, asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout_at(_deadline(began, 0)) as timeout:
            async for piece in request.content.iter_any():
                pieces.append(piece)
                size += len(piece)
                timeout.reschedule(_deadline(began, size))
    except TimeoutError:
        raise RefusalError(408, "The body is truncated, or arrived too slowly.") from None
    return b"".join(pieces)


async def send(request: web.Request, body: bytes) -> web.StreamResponse:
    """Send `body` now, so that the caller holds its allowances until it has left."""
    response = web.StreamResponse(headers={"Content-Type": MEDIA_TYPE})
    response.content_length = len(body)
    now = asyncio.get_running_loop().time
    began, size = now(), 0
    try:
        await response.prepare(request)
        for piece in pieces_of(body):
            size += len(piece)
            async with asyncio.timeout_at(min(_deadline(began, size), now() + IDLE_SECONDS)):
                await response.write(piece)
    except (TimeoutError, ConnectionError):
        if request.transport is not None:
            request.transport.abort()
    return response
