"""A database as named arrays. The spectra, two thirds of its size, are made again on loading."""

import dataclasses
import json
from typing import Any

import jax
import numpy as np

from splinterjax.kernels.runtime.padding import as_result
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lattice.encoding import Encoding
from splinterjax.schemes.lattice.table import Rows, Table, table_of
from splinterjax.servers.preparation import with_backward

# Version 1 had a row for every index, and no number of its own.
_VERSION = 2


def _split(node: Any, prefix: str, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    """Put a dataclass's arrays in `tensors`, and return its static fields."""
    settings = {}
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        if field.metadata.get("static"):
            settings[field.name] = value
        elif hasattr(value, "dtype"):
            tensors[prefix + field.name] = np.asarray(value)
    return settings


def _join(kind: type, prefix: str, tensors: dict[str, np.ndarray], **given: Any) -> Any:
    arrays = {field.name: tensors.get(prefix + field.name) for field in dataclasses.fields(kind)}
    return kind(**(arrays | given))


def to_tensors(
    follows_records: bool, info: DatabaseInfo, plain: Any, forward: Table
) -> dict[str, np.ndarray]:
    """A database's parts as arrays, with its settings as the bytes of a JSON object."""
    tensors = {} if plain is None else {"plain": np.asarray(plain)}
    for number, rows in enumerate(forward.parts):
        _split(rows, f"segment.{number}.", tensors)
    settings = {
        "version": _VERSION,
        "info": _split(info, "info.", tensors),
        "encoding": _split(info.encoding, "encoding.", tensors),
        "segments": len(forward.segments),
        "follows_records": follows_records,
    }
    return tensors | {"settings": np.frombuffer(json.dumps(settings).encode(), np.uint8)}


def from_tensors(
    tensors: dict[str, np.ndarray],
) -> tuple[bool, DatabaseInfo, Any, Table, Table | None]:
    """The inverse of `to_tensors`."""
    settings = json.loads(tensors["settings"].tobytes())
    if (version := settings.get("version", 1)) > _VERSION:
        raise ValueError(f"This database has format version {version}; upgrade splinterjax.")
    if version == 1:
        settings["info"] |= {"generation": 0, "first_rows": settings["info"].pop("first_count")}
    encoding = _join(Encoding, "encoding.", tensors, **settings["encoding"])
    info = _join(DatabaseInfo, "info.", tensors, encoding=encoding, **settings["info"])
    info.require_valid()
    parts = [_join(Rows, f"segment.{number}.", tensors) for number in range(settings["segments"])]
    forward = table_of(info.layout("scores"), parts)
    info, plain = jax.tree.map(as_result, (info, tensors.get("plain")))
    return settings["follows_records"], *with_backward(info, plain, forward, None)
