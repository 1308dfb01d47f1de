"""The HTTP endpoints. The event loop only moves bytes, so it can always refuse quickly."""

import asyncio
import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from aiohttp import web

from splinterjax.schemes.messages import LimitError, OutdatedError, size_of
from splinterjax.service.server import bodies
from splinterjax.service.server.admission import Allowance, RefusalError
from splinterjax.service.server.connections import Connections
from splinterjax.service.server.holdings import Collection, Holdings, Order
from splinterjax.service.server.state import ACCOUNTS, Bill, State, Token
from splinterjax.service.wire import FRAME_BYTES, REPLACED, VERSION

MOST_REQUESTS = 64

log = logging.getLogger("splinterjax.service")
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


def _refusal(error: Exception) -> tuple[int, str]:
    """The status and the cause that the client gets."""
    if isinstance(error, RefusalError):
        return error.status, str(error)
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status, str(error)
    if isinstance(error, OSError):
        log.error("%s", error)
        return 507, f"The server's state folder has failed. {error.strerror or ''}"
    log.error("A request failed.", exc_info=error)
    return 500, "The server failed to answer. Its log has the cause."


class Service:
    """Collections behind one ledger. `budgets` are for tokens without their own; None sets none."""

    def __init__(
        self,
        state: State,
        collections: dict[str, Collection],
        budgets: dict[str, int] | None,
        connections: Connections,
    ) -> None:
        self._state, self._budgets, self._connections = state, budgets, connections
        self.collections = collections
        self._limits = collections[""].holdings.catalogue.limits
        self._requests = Allowance(MOST_REQUESTS)
        # Half of this is the largest request with the largest reply.
        self._memory = Allowance(4 * (self._limits.body + FRAME_BYTES))
        # One thread each: XLA spreads an answer over the cores, and its scratch bounds memory.
        self._small, self._large, self._updates = (ThreadPoolExecutor(1) for _ in range(3))

    def application(self) -> web.Application:
        """The routes."""
        app = web.Application()
        app.router.add_get("/health", self._health)
        for name in ("info", "collections", "budget"):
            endpoint = self._guarded(getattr(self, f"_{name}"))
            app.router.add_get(f"/v1/{name}", endpoint, allow_head=False)
        app.router.add_post("/v1/respond", self._guarded(self._respond))
        return app

    def close(self) -> None:
        """Wait for the work that has begun."""
        for executor in (self._small, self._large, self._updates):
            executor.shutdown()

    async def present(self, name: str) -> Holdings:
        """A collection, with every change that the owner has made so far."""
        if (collection := self.collections.get(name)) is None:
            raise RefusalError(404, "The server has no collection of that name.")
        if collection.holdings.version < (latest := collection.latest()):
            await asyncio.wrap_future(self._updates.submit(collection.catch_up, latest))
        return collection.holdings

    def _guarded(self, endpoint: _Endpoint) -> Callable[[web.Request], Any]:
        async def handle(request: web.Request) -> web.StreamResponse:
            token = None
            try:
                scheme, _, text = request.headers.get("Authorization", "").partition(" ")
                token = self._state.find_token(text) if scheme.lower() == "bearer" else None
                if token is None:
                    raise RefusalError(401, "The token is missing, unknown or revoked.")
                with self._requests.hold(token.id, 1), self._connections.busy(request.transport):
                    return await endpoint(request, token)
            except Exception as error:
                status, cause = _refusal(error)
                # The cause may quote the body, so only the client gets it.
                log.info("%s %d", token.name if token else "-", status)
                headers = _HEADERS.get(status)
                return web.json_response({"detail": cause}, status=status, headers=headers)

        return handle

    async def _health(self, request: web.Request) -> web.StreamResponse:
        return web.json_response({"status": "ready", "version": VERSION})

    async def _collections(self, request: web.Request, token: Token) -> web.StreamResponse:
        return web.json_response([name for name in self.collections if name])

    async def _info(self, request: web.Request, token: Token) -> web.StreamResponse:
        holdings = await self.present(request.query.get("collection", ""))
        if request.headers.get("If-None-Match") == holdings.tag:
            return web.Response(status=304)
        return await bodies.send(request, holdings.description)

    async def _budget(self, request: web.Request, token: Token) -> web.StreamResponse:
        counts = {}
        for name in ACCOUNTS:
            account = self._state.account(token, name)
            remaining = self._budgets and account.left(self._budgets[name])
            counts[name] = {"spent": account.spent, "remaining": remaining}
        return web.json_response(counts)

    async def _respond(self, request: web.Request, token: Token) -> web.StreamResponse:
        began, length = time.perf_counter(), bodies.declared_length(request, self._limits.body)
        with contextlib.ExitStack() as held:
            held.enter_context(self._memory.hold(token.id, length))
            body = await bodies.receive(request)
            holdings = await self.present(request.query.get("collection", ""))
            if request.headers.get("If-Match") not in (None, f'"{holdings.catalogue.edition}"'):
                raise RefusalError(412, REPLACED)
            order = await asyncio.to_thread(holdings.read, body)
            del body
            held.enter_context(self._memory.hold(token.id, size_of(order.plan.reply)))
            # When the client goes, aiohttp cancels this task, and with it work that is queued.
            held.callback((gone := threading.Event()).set)
            lane = self._small if order.is_small else self._large
            work = lane.submit(self._answer, holdings, order, token, gone)
            reply, charged = await asyncio.wrap_future(work)
            summary = f"{order.plan.holding} slots={order.request.slots} charged={charged}"
            log.info("%s 200 %s %.1f ms", token.name, summary, 1e3 * (time.perf_counter() - began))
            return await bodies.send(request, reply)

    def _answer(
        self, holdings: Holdings, order: Order, token: Token, gone: threading.Event
    ) -> tuple[bytes, int]:
        """The reply, and the slots that were durably charged for it."""
        if self._budgets is None or not order.request.slots:
            return holdings.answer(order, gone), 0
        account = holdings.catalogue.info(order.plan.holding).account
        bill = Bill(token, order.digest, account, order.request.slots, self._budgets[account])
        # Asked first so that a spent token gets no work, and charged last so that a fault is free.
        self._state.price(bill)
        reply = holdings.answer(order, gone)
        if gone.is_set():
            raise CancelledError
        return reply, self._state.charge(bill._replace(reply=hashlib.sha256(reply).digest()))
