"""A server on a thread of its own: warm up, answer, save changes, and stop cleanly."""

import asyncio
import ctypes
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from aiohttp import web
from filelock import BaseFileLock

from splinterjax.core.arrays import ArrayLike
from splinterjax.servers.disclosure import describe_exposure
from splinterjax.service.server.collection import Collection
from splinterjax.service.server.connections import Connections
from splinterjax.service.server.editing import StoredTable
from splinterjax.service.server.endpoints import Endpoints
from splinterjax.service.server.records import PathLike, RecordFile, Records
from splinterjax.service.server.state import State
from splinterjax.service.server.store.journal import lock_tables
from splinterjax.service.wire import log

_SHUTDOWN_SECONDS = 30
# Tables are saved at most this often, and for at most a tenth of the time.
_SAVE_SECONDS = 10.0
# aiohttp's own lines quote what a client sent, which may hold a token. This logger has no parent.
_SILENT = logging.Logger("silent", logging.CRITICAL + 1)


def _get_ready(collections: dict[str, Collection], budgets: dict[str, int] | None) -> None:
    """Compile the first answers, and meanwhile tell the owner what is held and given away."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        snapshots = {name: collection.snapshot for name, collection in collections.items()}
        answers = [
            pool.submit(snapshot.warm_up, example)
            for snapshot in snapshots.values()
            for info in snapshot.catalogue.infos
            for example in info.examples()
        ]
        for name, snapshot in snapshots.items():
            if servers := ", ".join(map(repr, snapshot.servers.values())):
                log.info("Holding %s%s.", servers, name and f" as {name}")
            database: Any = snapshot.servers.get("database")
            if budgets and database:
                exposure = describe_exposure(database, budgets["queries"])
                log.warning("%s%s", name and f"{name}: ", exposure)
        for answer in answers:
            answer.result()


def _return_free_memory() -> None:
    """Arrow and glibc keep what reading, changing or saving a table has freed, unless asked."""
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Running:
    """What `serve` returns. It answers until `stop`, or the end of a `with` block.

    Attributes:
        url: The address that clients pass to `connect`.
        state: The state folder, which creates, tops up and revokes tokens.
    """

    def __init__(
        self,
        state: State,
        claim: BaseFileLock,
        collections: dict[str, Collection],
        budgets: dict[str, int] | None,
        connections: Connections,
    ) -> None:
        _get_ready(collections, budgets)
        _return_free_memory()
        self.state, self.url, self._claim = state, connections.url, claim
        self._collections, self._connections = collections, connections
        self._endpoints = Endpoints(state, collections, budgets, connections)
        self._stopping: Future[None] = Future()
        connections.listen()
        self._thread = threading.Thread(target=self._run, daemon=True)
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
        records: ArrayLike | Records | RecordFile | None = None,
        items: Iterable[bytes | str] | None = None,
        collection: str = "",
        *,
        ids: Iterable[str | int] | None = None,
    ) -> range:
        """Durably append records, as `StoredTable.add` does. An ID in use replaces its record.

        Args:
            records: Vectors (records, dim), or a `Records` or `RecordFile`.
            items: An item for each vector, if the table has items.
            collection: The table's name, if it has one.
            ids: An ID for each vector, if the table has IDs.

        Returns:
            The new records' indices.
        """
        return StoredTable(self.state, collection).add(records, items, ids)

    def remove(
        self,
        indices: ArrayLike | None = None,
        collection: str = "",
        *,
        ids: Iterable[str | int] | None = None,
    ) -> int:
        """Durably remove records with their items, as `StoredTable.remove` does.

        Args:
            indices: The records' indices.
            collection: The table's name, if it has one.
            ids: The records' IDs, in place of `indices`.

        Returns:
            How many records were removed.
        """
        return StoredTable(self.state, collection).remove(indices, ids)

    def export(self, path: PathLike, collection: str = "") -> int:
        """Write the live records of a `collection` to `path`, and say how many there were."""
        return StoredTable(self.state, collection).export(path)

    def _run(self) -> None:
        asyncio.run(self._answer_until_stopped())
        self._endpoints.close()
        # A writer either comes before the last save, or finds no server and saves by itself.
        with lock_tables(self.state):
            self._save()
            self._claim.release()

    async def _answer_until_stopped(self) -> None:
        runner = web.AppRunner(
            self._endpoints.application(),
            handler_cancellation=True,
            shutdown_timeout=_SHUTDOWN_SECONDS,
            auto_decompress=False,
            access_log=None,
            logger=_SILENT,
        )
        await runner.setup()
        assert runner.server is not None
        with self._connections.listener:
            jobs = self._connections.accept(runner.server), self._keep_saving()
            tasks = [asyncio.create_task(job) for job in jobs]
            await asyncio.wrap_future(self._stopping)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        await runner.cleanup()
        await self._connections.drain()

    async def _keep_saving(self) -> None:
        pause = _SAVE_SECONDS
        while True:
            await asyncio.sleep(pause)
            began = time.monotonic()
            await asyncio.to_thread(self._save)
            pause = max(_SAVE_SECONDS, 10 * (time.monotonic() - began))

    def _save(self) -> None:
        for collection in self._collections.values():
            try:
                collection.save()
            except Exception as error:  # Even a lack of memory must not end all later saves.
                log.error("A table was not saved, and its changes stay in the journal. %s", error)
        _return_free_memory()
