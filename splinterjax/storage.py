"""Saving the library's values as safetensors files, and opening them again."""

import os
from typing import TypeAlias

from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.decoys import DecoyRun, DecoyState, storage
from splinterjax.servers.database import Database
from splinterjax.servers.items import ItemTable
from splinterjax.stats.mixture import Mixture
from splinterjax.tables.decoy import TableDecoy

Stored: TypeAlias = Mixture | DecoyState | DecoyRun | TableDecoy | Database | ItemTable

_KINDS: dict[str, type[TableDecoy | Database | ItemTable]] = {
    "TableDecoy": TableDecoy,
    "Database": Database,
    "ItemTable": ItemTable,
}


def save(path: str | os.PathLike, value: Stored) -> None:
    """Write a value to a safetensors file. After any crash, the file is all old or all new.

    Only its owner can read the file of a database or of items, since it holds their secrets.

    Args:
        path: The file to write.
        value: A `Mixture`, a `DecoyState` or a `DecoyRun`, or a batch of one of them; or a
            `TableDecoy`, a `Database` or an `ItemTable`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "target.safetensors")
    ...     sj.save(path, sj.random_mixture(jax.random.key(0), dim=3, components=4))
    ...     sj.load(path).means.shape
    (4, 3)
    """
    if isinstance(value, Mixture | DecoyState | DecoyRun):
        return storage.save(path, value)
    for name, kind in _KINDS.items():
        if isinstance(value, kind):
            return write_tensors(path, name, value.to_tensors(), private=kind is not TableDecoy)
    raise TypeError(
        "`value` must be a Mixture, a DecoyState, a DecoyRun, a TableDecoy, a Database or an "
        f"ItemTable, not {type(value).__name__}. From a fit, save its `.mixture`."
    )


def load(path: str | os.PathLike) -> Stored:
    """Open what `save` wrote, in this release or any earlier one.

    Args:
        path: The file to read.

    Returns:
        The value. A mixture of float64 needs `jax_enable_x64`, so that no digit is lost.

    Raises:
        ValueError: If the file is damaged, or was not written by this library.
    """
    name, tensors = read_tensors(path)
    if name in _KINDS:
        return _KINDS[name].from_tensors(tensors)
    return storage.restore(path, name, tensors)
