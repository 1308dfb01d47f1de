"""What `query` keeps so that a job that was cut short goes on, and pays nothing twice.

A server charges once for one body, and a body follows from the key, the input and the server's
description. So a job keeps its key and that description, with the result of each finished batch.
"""

import contextlib
import hashlib
import hmac
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from jax import Array

from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.keys import secret_key
from splinterjax.service.catalogue import Catalogue
from splinterjax.service.client.remote import RemoteServer
from splinterjax.service.wire import decode, encode

Arrays = dict[str, np.ndarray]


class Job:
    """One run of a task, kept in `folder`. `pinned` is the server as it was when the job began."""

    def __init__(self, folder: Path, server: RemoteServer, budget: Callable[[], None]) -> None:
        self._folder, start = folder, folder / "start.safetensors"
        saved = read_tensors(start)[1] if start.exists() else None
        catalogue = saved and decode(saved["catalogue"].tobytes(), [Catalogue])
        if saved and catalogue.edition == server.catalogue.edition:  # type: ignore[union-attr]
            print(f"Going on with the job in {folder}.", file=sys.stderr)
        else:
            # Only a new job is checked, since an old one may have paid for more than it holds.
            budget()
            self.forget()
            folder.mkdir(0o700)
            catalogue = server.catalogue
            parts = {"seed": secrets.token_bytes(32), "catalogue": encode(catalogue)}
            saved = {name: np.frombuffer(data, np.uint8) for name, data in parts.items()}
            write_tensors(start, "job", saved)
        self._seed, self.pinned = saved["seed"].tobytes(), server.pinned(catalogue)  # type: ignore

    def step(self, name: str, compute: Callable[[Array], Arrays]) -> Arrays:
        """`compute(key)` for this step's own key, unless an earlier run has its result."""
        if (path := self._folder / f"{name}.safetensors").exists():
            return read_tensors(path)[1]
        result = compute(secret_key(hmac.digest(self._seed, name.encode(), "sha256")))
        write_tensors(path, "step of a job", result)
        return {name: np.asarray(array) for name, array in result.items()}

    def forget(self) -> None:
        """Delete what is kept. The start goes first, so that no half of a job is ever resumed."""
        (self._folder / "start.safetensors").unlink(missing_ok=True)
        if self._folder.exists():
            shutil.rmtree(self._folder)


def _name(parts: list[Any]) -> str:
    def describe(array: np.ndarray) -> Any:
        data = np.ascontiguousarray(array).data
        return str(array.dtype), array.shape, hashlib.sha256(data).digest()

    return hashlib.sha256(msgspec.msgpack.encode(parts, enc_hook=describe)).hexdigest()[:32]


@contextlib.contextmanager
def job_for(parts: list[Any], server: RemoteServer, budget: Callable[[], None]) -> Iterator[Job]:
    """The job that `parts` describe, which is forgotten once the block has succeeded.

    They include the token, so the folder's name lets nobody else test a guess at the queries.
    """
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    (jobs := Path(home, "splinterjax")).mkdir(0o700, parents=True, exist_ok=True)
    folder = jobs / _name(parts)
    try:
        lock = FileLock(folder.with_suffix(".lock"), mode=0o600).acquire(timeout=0)
    except Timeout:
        raise ValueError("The same job is running in another process.") from None
    with lock:
        yield (job := Job(folder, server, budget))
        sys.stdout.flush()
        job.forget()
    with contextlib.suppress(OSError):
        folder.with_suffix(".lock").unlink()
