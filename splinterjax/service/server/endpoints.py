"""The HTTP endpoints. The event loop only moves bytes, so it can always refuse quickly."""

import asyncio
import contextlib
import hashlib
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial

from aiohttp import web

from splinterjax.schemes.messages import LimitError, OutdatedError, size_of
from splinterjax.service.catalogue import holding_for
from splinterjax.service.server.collection import Collection, Order, Snapshot
from splinterjax.service.server.connections import IDLE_SECONDS, Connections
from splinterjax.service.server.state import ACCOUNTS, Bill, State, Token
from splinterjax.service.wire import FRAME_BYTES, MEDIA_TYPE, REPLACED, VERSION, log, pieces_of

MOST_REQUESTS = 64

# A body gets a grace period, and then must move at this rate on average.
_GRACE_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 2**16
_STATUSES = {
    LimitError: 413,
    OutdatedError: 409,
    PermissionError: 403,
    ValueError: 400,
    TypeError: 400,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_Endpoint = Callable[[web.Request, Token], Awaitable[web.StreamResponse]]


class _RefusalError(Exception):
    """An HTTP status, and the cause to tell the client."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def _refusal(error: Exception) -> tuple[int, str]:
    """The status and the cause that the client gets."""
    if isinstance(error, _RefusalError):
        return error.status, str(error)
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status, str(error)
    if isinstance(error, OSError):
        log.error("%s", error)
        return 507, f"The server's state folder has failed. {error.strerror or ''}"
    log.error("A request failed.", exc_info=error)
    return 500, "The server failed to answer. Its log has the cause."


class _Allowance:
    """A quantity shared among tokens, of which no one token gets more than half."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._held: Counter[Token] = Counter()

    @contextlib.contextmanager
    def hold(self, token: Token, amount: int) -> Iterator[None]:
        """Take `amount` for a while, or refuse at once. Only the event loop may call this."""
        if 2 * (self._held[token] + amount) > self._total:
            raise _RefusalError(429, "This token has too many requests under way. Try again soon.")
        if self._held.total() + amount > self._total:
            raise _RefusalError(503, "The server is busy. Try again soon.")
        self._held[token] += amount
        try:
            yield
        finally:
            self._held[token] -= amount


def _deadline(began: float, moved: int) -> float:
    return began + _GRACE_SECONDS + moved / _SLOWEST_BYTES_PER_SECOND


async def _receive(request: web.Request) -> bytes:
    """The whole body, which must keep moving."""
    pieces, size, began = [], 0, asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout_at(_deadline(began, 0)) as timeout:
            async for piece in request.content.iter_any():
                pieces.append(piece)
                size += len(piece)
                timeout.reschedule(_deadline(began, size))
    except TimeoutError:
        raise _RefusalError(408, "The body is truncated, or arrived too slowly.") from None
    return b"".join(pieces)


async def _send(request: web.Request, body: bytes) -> web.StreamResponse:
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


class Endpoints:
    """Collections behind one ledger. `budgets` are for tokens without their own; None sets none."""

    def __init__(
        self,
        state: State,
        collections: dict[str, Collection],
        budgets: dict[str, int] | None,
        connections: Connections,
    ) -> None:
        self._state, self._budgets = state, budgets
        self._collections, self._connections = collections, connections
        self._most_bytes = collections[""].snapshot.catalogue.limits.body
        self._requests = _Allowance(MOST_REQUESTS)
        # Half of this is the largest request with the largest reply.
        self._memory = _Allowance(4 * (self._most_bytes + FRAME_BYTES))
        # One thread each: XLA spreads an answer over the cores, and its scratch bounds memory.
        self._small, self._large, self._updates = (ThreadPoolExecutor(1) for _ in range(3))

    def application(self) -> web.Application:
        """The routes."""
        app = web.Application()
        app.router.add_get("/health", self._health)
        for method, path, endpoint in [
            ("GET", "/v1/collections", self._names),
            ("GET", "/v1/budget", self._budget),
            ("GET", "/v1/info", self._info),
            ("POST", "/v1/respond", self._respond),
        ]:
            app.router.add_route(method, path, partial(self._admit, endpoint))
        return app

    def close(self) -> None:
        """Wait for the work that has begun."""
        for executor in (self._small, self._large, self._updates):
            executor.shutdown()

    async def _admit(self, endpoint: _Endpoint, request: web.Request) -> web.StreamResponse:
        """Pass on a request that has a valid token and room, and turn any error into a refusal."""
        token = None
        try:
            scheme, _, text = request.headers.get("Authorization", "").partition(" ")
            token = self._state.find_token(text) if scheme.lower() == "bearer" else None
            if token is None:
                raise _RefusalError(401, "The token is missing, unknown or revoked.")
            with self._requests.hold(token, 1), self._connections.busy(request.transport):
                return await endpoint(request, token)
        except Exception as error:
            status, cause = _refusal(error)
            # The cause may quote the body, so only the client gets it.
            log.info("%s %d", token.name if token else "-", status)
            return web.json_response({"detail": cause}, status=status, headers=_HEADERS.get(status))

    async def _snapshot(self, request: web.Request) -> Snapshot:
        """The collection that is asked for, with every change that the owner has made so far."""
        if (collection := self._collections.get(request.query.get("collection", ""))) is None:
            raise _RefusalError(404, "The server has no collection of that name.")
        if collection.snapshot.version < (latest := collection.latest_version()):
            await asyncio.wrap_future(self._updates.submit(collection.catch_up, latest))
        return collection.snapshot

    async def _health(self, request: web.Request) -> web.StreamResponse:
        return web.json_response({"status": "ready", "version": VERSION})

    async def _names(self, request: web.Request, token: Token) -> web.StreamResponse:
        return web.json_response([name for name in self._collections if name])

    async def _budget(self, request: web.Request, token: Token) -> web.StreamResponse:
        counts = {}
        for name in ACCOUNTS:
            account = self._state.account(token, name)
            remaining = self._budgets and account.left(self._budgets[name])
            counts[name] = {"spent": account.spent, "remaining": remaining}
        return web.json_response(counts)

    async def _info(self, request: web.Request, token: Token) -> web.StreamResponse:
        snapshot = await self._snapshot(request)
        if request.headers.get("If-None-Match") == snapshot.tag:
            return web.Response(status=304)
        return await _send(request, snapshot.description)

    async def _respond(self, request: web.Request, token: Token) -> web.StreamResponse:
        began, length, limit = time.perf_counter(), request.content_length, self._most_bytes
        if length is None:
            raise _RefusalError(411, "A request must state its Content-Length.")
        if length > limit + FRAME_BYTES:
            raise LimitError(f"The body has {length:,} bytes, over the limit of {limit:,}.")
        with contextlib.ExitStack() as held:
            held.enter_context(self._memory.hold(token, length))
            body = await _receive(request)
            snapshot = await self._snapshot(request)
            if request.headers.get("If-Match") not in (None, f'"{snapshot.catalogue.edition}"'):
                raise _RefusalError(412, REPLACED)
            order = await asyncio.to_thread(snapshot.read, body)
            del body
            held.enter_context(self._memory.hold(token, size_of(order.reply_like)))
            # When the client goes, aiohttp cancels this task, and with it work that is queued.
            held.callback((gone := threading.Event()).set)
            lane = self._small if order.is_small else self._large
            work = lane.submit(self._answer, snapshot, order, token, gone)
            reply, charged = await asyncio.wrap_future(work)
            summary = f"{holding_for(order.request)} slots={order.request.slots} charged={charged}"
            log.info("%s 200 %s %.1f ms", token.name, summary, 1e3 * (time.perf_counter() - began))
            return await _send(request, reply)

    def _answer(
        self, snapshot: Snapshot, order: Order, token: Token, gone: threading.Event
    ) -> tuple[bytes, int]:
        """The reply, and the slots that were durably charged for it."""
        if self._budgets is None or not order.request.slots:
            return snapshot.answer(order, gone), 0
        account = snapshot.catalogue.info(holding_for(order.request)).account
        bill = Bill(token, order.digest, account, order.request.slots, self._budgets[account])
        # Asked first so that a spent token gets no work, and charged last so that a fault is free.
        self._state.price(bill)
        reply = snapshot.answer(order, gone)
        if gone.is_set():
            raise CancelledError
        return reply, self._state.charge(bill._replace(reply=hashlib.sha256(reply).digest()))
