"""What a job keeps, so that it goes on after being cut short and pays for no batch twice.

A server charges once for one reply, and a request follows from the key, the input and the table's
description. So a job keeps a seed for its keys, with the result of each finished step.
"""

import contextlib
import hashlib
import hmac
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from jax import Array

from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.keys import secret_key
from splinterjax.service.wire import VERSION, log

Arrays = dict[str, np.ndarray]


class Checkpoints:
    """The seed and the finished steps of one job, in a folder of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._start, self._seed = folder, folder / "start.safetensors", b""

    def resume(self, edition: str) -> bool:
        """Take up an earlier run, if there was one on this `edition` of the server's data."""
        if not self._start.exists():
            return False
        saved = read_tensors(self._start)[1]
        self._seed = saved.pop("seed").tobytes()
        # Release 0.3.0 kept the whole catalogue, with the edition in it.
        if not any(edition.encode() in array.tobytes() for array in saved.values()):
            return False
        log.info("Going on with the job in %s.", self._folder)
        return True

    def begin(self, edition: str) -> None:
        """Start afresh, with a new seed."""
        self.forget()
        self._folder.mkdir(0o700)
        self._seed = secrets.token_bytes(32)
        parts = {"seed": self._seed, "edition": edition.encode()}
        write_tensors(self._start, "job", {k: np.frombuffer(v, np.uint8) for k, v in parts.items()})

    def step(self, name: str, compute: Callable[[Array], Arrays]) -> Arrays:
        """`compute(key)` for this step's own key, unless an earlier run has its result."""
        if (path := self._folder / f"{name}.safetensors").exists():
            return read_tensors(path)[1]
        result = compute(
            secret_key(hmac.digest(self._seed, f"{VERSION} {name}".encode(), "sha256"))
        )
        write_tensors(path, "step of a job", result)
        return {name: np.asarray(array) for name, array in result.items()}

    def undo(self, stage: str) -> None:
        """Drop every step whose name starts with `stage`."""
        for path in self._folder.glob(f"{stage}*.safetensors"):
            path.unlink()

    def forget(self) -> None:
        """Delete what is kept. The start goes first, so that no half of a job is ever resumed."""
        self._start.unlink(missing_ok=True)
        if self._folder.exists():
            shutil.rmtree(self._folder)


def _name(parts: list[Any]) -> str:
    def describe(array: Any) -> Any:
        data = np.ascontiguousarray(array).data
        return str(array.dtype), array.shape, hashlib.sha256(data).digest()

    return hashlib.sha256(msgspec.msgpack.encode(parts, enc_hook=describe)).hexdigest()[:32]


@contextlib.contextmanager
def checkpoints_for(parts: list[Any]) -> Iterator[Checkpoints]:
    """The checkpoints of the job that `parts` describe, forgotten once the block has succeeded.

    The parts include the token, so the folder's name lets nobody else test a guess at the queries.
    """
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    (jobs := Path(home, "splinterjax")).mkdir(0o700, parents=True, exist_ok=True)
    folder = jobs / _name(parts)
    try:
        lock = FileLock(folder.with_suffix(".lock"), mode=0o600).acquire(timeout=0)
    except Timeout:
        raise ValueError("The same job is running in another process.") from None
    with lock:
        yield (checkpoints := Checkpoints(folder))
        checkpoints.forget()
    with contextlib.suppress(OSError):
        folder.with_suffix(".lock").unlink()
