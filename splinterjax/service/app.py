"""The HTTP endpoints. The event loop only moves bytes, so it can always refuse quickly."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from splinterjax.schemes.messages import LimitError, size_of
from splinterjax.service.admission import Allowance
from splinterjax.service.holdings import Holdings
from splinterjax.service.state import Token
from splinterjax.service.wire import FRAME_BYTES, MEDIA_TYPE, VERSION, encode

MOST_REQUESTS = 64

_log = logging.getLogger("splinterjax.service")
_PIECE_BYTES = 2**20
# A body gets a grace period, and then must move at this rate on average.
_GRACE_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 2**16


def _seconds_for(size: int) -> float:
    return _GRACE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND


class _Reply(Response):
    """A body sent in pieces, which keeps its share of the allowances until it has left."""

    def __init__(self, body: bytes, held: contextlib.ExitStack) -> None:
        super().__init__(body, media_type=MEDIA_TYPE)
        self._held = held

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        began = asyncio.get_running_loop().time()
        with self._held, contextlib.suppress(TimeoutError):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for start in range(0, len(self.body), _PIECE_BYTES):
                piece = self.body[start : start + _PIECE_BYTES]
                more = start + _PIECE_BYTES < len(self.body)
                async with asyncio.timeout_at(began + _seconds_for(start)):
                    await send({"type": "http.response.body", "body": piece, "more_body": more})


def _declared_length(request: Request, limit: int) -> int:
    if "content-length" not in request.headers or "transfer-encoding" in request.headers:
        raise HTTPException(411, "A request must state its Content-Length.")
    length = int(request.headers["content-length"])
    if length > limit + FRAME_BYTES:
        raise HTTPException(413, f"The body has {length:,} bytes, over the limit of {limit:,}.")
    return length


async def _receive(request: Request) -> bytes:
    pieces, size, began = [], 0, asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout_at(began + _seconds_for(0)) as timeout:
            async for piece in request.stream():
                pieces.append(piece)
                size += len(piece)
                timeout.reschedule(began + _seconds_for(size))
    except TimeoutError:
        raise HTTPException(408, "The body is truncated, or arrived too slowly.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The body is truncated.") from None
    return b"".join(pieces)


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise HTTPException(403, str(error)) from None
    except (ValueError, TypeError) as error:
        raise HTTPException(413 if isinstance(error, LimitError) else 400, str(error)) from None


def create_app(holdings: Holdings, reader: Executor, worker: Executor) -> FastAPI:
    """The service. `reader` checks requests, and `worker` answers them."""
    app = FastAPI(openapi_url=None)
    catalogue, description = holdings.catalogue, encode(holdings.catalogue)
    requests = Allowance(MOST_REQUESTS)
    # Half of this is the largest request with the largest reply.
    memory = Allowance(4 * max(catalogue.limits.body + FRAME_BYTES, len(description)))

    def authenticate(request: Request) -> Token:
        scheme, _, text = request.headers.get("authorization", "").partition(" ")
        token = holdings.state.find_token(text) if scheme.lower() == "bearer" else None
        if token is None:
            detail = "The token is missing, unknown or revoked."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        return token

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ready", "version": VERSION}

    @app.get("/v1/info")
    async def info(request: Request) -> Response:
        held = contextlib.ExitStack()
        held.enter_context(requests.hold(authenticate(request).id, 1))
        return _Reply(description, held)

    @app.get("/v1/budget")
    async def budget(request: Request) -> dict[str, int | None]:
        spent = authenticate(request).spent
        remaining = None if holdings.budget is None else max(holdings.budget - spent, 0)
        return {"spent": spent, "remaining": remaining}

    async def answer(request: Request, token: Token) -> tuple[Response, str]:
        length = _declared_length(request, catalogue.limits.body)
        if request.headers.get("if-match") not in (None, f'"{catalogue.edition}"'):
            raise HTTPException(412, "The server's data has changed. Connect again.")
        run = asyncio.get_running_loop().run_in_executor
        with contextlib.ExitStack() as held, _as_refusals():
            held.enter_context(requests.hold(token.id, 1))
            held.enter_context(memory.hold(token.id, length))
            order = await run(reader, holdings.read, await _receive(request))
            held.enter_context(memory.hold(token.id, size_of(order.plan.reply)))
            body, charged = await run(worker, holdings.answer, token, order)
            summary = f"{order.plan.holding} slots={order.plan.slots} charged={charged}"
            return _Reply(body, held.pop_all()), summary

    @app.post("/v1/respond")
    async def respond(request: Request) -> Response:
        began, name = time.perf_counter(), "-"
        try:
            token = authenticate(request)
            name = token.name
            reply, summary = await answer(request, token)
        except HTTPException as refusal:
            # The reason may quote the body, so only the client gets it.
            _log.info("%s %d", name, refusal.status_code)
            raise
        _log.info("%s 200 %s %.1f ms", name, summary, 1e3 * (time.perf_counter() - began))
        return reply

    return app
