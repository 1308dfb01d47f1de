"""Saving the library's values as safetensors files, and opening them again."""

import os
from typing import TypeAlias

from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.decoys import DecoyRun, DecoyState, storage
from splinterjax.servers.database import Database
from splinterjax.servers.items import ItemTable
from splinterjax.stats.mixture import Mixture

Stored: TypeAlias = Mixture | DecoyState | DecoyRun | Database | ItemTable

_SERVERS: dict[str, type[Database | ItemTable]] = {"Database": Database, "ItemTable": ItemTable}


def save(path: str | os.PathLike, value: Stored) -> None:
    """Write a mixture, a training state, a batch of either, a database or items, atomically.

    Only its owner can read the file of a database or of items, since it holds their secrets.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "target.safetensors")
    ...     sj.save(path, sj.random_mixture(jax.random.key(0), dim=3, components=4))
    ...     sj.load(path).means.shape
    (4, 3)
    """
    if isinstance(value, Mixture | DecoyState | DecoyRun):
        return storage.save(path, value)
    for kind, server in _SERVERS.items():
        if isinstance(value, server):
            return write_tensors(path, kind, value.to_tensors(), private=True)
    raise TypeError(
        "`value` must be a Mixture, a DecoyState, a Database or an ItemTable, not "
        f"{type(value).__name__}. From a run or a fit, save its `.mixture` or `.state`."
    )


def load(path: str | os.PathLike) -> Stored:
    """What `save` wrote. A mixture of float64 needs `jax_enable_x64`, so that no digit is lost."""
    kind, tensors = read_tensors(path)
    if kind in _SERVERS:
        return _SERVERS[kind].from_tensors(tensors)
    return storage.restore(path, kind, tensors)
