"""A service on a thread of its own: warm up, answer, save changes, and stop cleanly."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np
from aiohttp import web

from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.schemes.lookup.members import as_indices
from splinterjax.servers.items import as_byte_strings
from splinterjax.service.server import connections, journal
from splinterjax.service.server.app import Service, log
from splinterjax.service.server.exposure import Exposure
from splinterjax.service.server.holdings import Collection
from splinterjax.service.server.state import State

_SHUTDOWN_SECONDS = 30
_FLUSH_SECONDS = 1.0
_TICK_SECONDS = 1.0
_BACKLOG = 2048
# Tables are saved at most this often, and for at most a tenth of the time.
_SAVE_SECONDS = 10.0
# aiohttp's own lines quote what a client sent, which may hold a token. This logger has no parent.
_SILENT = logging.Logger("silent", logging.CRITICAL + 1)


def _announce(name: str, collection: Collection, budgets: dict[str, int] | None) -> None:
    if servers := collection.holdings.servers:
        log.info("Holding %s%s.", ", ".join(map(repr, servers.values())), name and f" as {name}")
    dim = collection.table and collection.table.row.form.dim
    if budgets and dim and (budget := budgets["queries"]) >= dim:
        log.warning("With a budget of %d, one token can determine all %d columns.", budget, dim)


class Running:
    """What `serve` returns. It answers at `url` until `stop`, or the end of a `with` block."""

    def __init__(
        self,
        state: State,
        collections: dict[str, Collection],
        budgets: dict[str, int] | None,
        exposure: Exposure,
        listener: socket.socket,
    ) -> None:
        for name, collection in collections.items():
            _announce(name, collection, budgets)
            collection.holdings.warm_up()
        self.state, self.url = state, exposure.url(listener)
        self._connections = connections.Connections(connections.most_connections())
        self._service = Service(state, collections, budgets, self._connections)
        self._stopping: Future[None] = Future()
        listener.listen(_BACKLOG)
        run = self._run(listener, exposure.tls())
        self._thread = threading.Thread(target=asyncio.run, args=[run], daemon=True)
        self._thread.start()

    def __repr__(self) -> str:
        return f"Running({self.url!r})"

    def __enter__(self) -> "Running":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Finish the requests under way, for up to 30 s, and save the tables."""
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._thread.join()

    def is_alive(self) -> bool:
        """Whether it still answers."""
        return self._thread.is_alive()

    def add(
        self,
        records: ArrayLike | None = None,
        items: Iterable[bytes | str] | None = None,
        collection: str = "",
    ) -> range:
        """Durably append records with their items, and give their indices."""
        vectors = None if records is None else np.asarray(as_real(records, "records"), float)
        texts = None if items is None else as_byte_strings(items)
        return journal.add_records(self.state, collection, vectors, texts)

    def remove(self, indices: ArrayLike, collection: str = "") -> None:
        """Durably remove records with their items."""
        count = journal.require_table(self.state, collection).count
        wanted = as_indices(indices, count).reshape(-1).tolist()
        journal.remove_records(self.state, collection, list(map(str, wanted)))

    async def _run(self, listener: socket.socket, tls: Any) -> None:
        runner = web.AppRunner(
            self._service.application(),
            handler_cancellation=True,
            shutdown_timeout=_SHUTDOWN_SECONDS,
            auto_decompress=False,
            access_log=None,
            logger=_SILENT,
        )
        await runner.setup()
        assert runner.server is not None
        with listener:
            jobs = (
                self._connections.accept(listener, runner.server, tls),
                self._sweep(),
                self._keep(),
            )
            tasks = [asyncio.create_task(job) for job in jobs]
            await asyncio.wrap_future(self._stopping)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        await runner.cleanup()
        # Closing TLS waits for the other side, which an idle client never answers.
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._connections.count() and time.monotonic() < deadline + _FLUSH_SECONDS:
            await asyncio.sleep(0.01)
            if time.monotonic() > deadline:
                self._connections.drop_idle(0)
        await self._save()
        self._service.close()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._connections.drop_idle(connections.IDLE_SECONDS)

    async def _keep(self) -> None:
        pause = _SAVE_SECONDS
        while True:
            await asyncio.sleep(pause)
            began = time.monotonic()
            await self._save()
            pause = max(_SAVE_SECONDS, 10 * (time.monotonic() - began))

    async def _save(self) -> None:
        for name, collection in self._service.collections.items():
            try:
                if collection.table is not None:
                    await self._service.present(name)
                    await asyncio.to_thread(collection.table.save)
            except (OSError, ValueError) as error:
                log.error("A table was not saved, and its changes stay in the journal. %s", error)
