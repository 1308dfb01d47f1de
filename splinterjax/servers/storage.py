"""A database as named arrays. The spectra, two thirds of its size, are made again on loading."""

import dataclasses
import json
from typing import Any

import numpy as np

from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lattice.encoding import Encoding
from splinterjax.schemes.lattice.table import IntegerRows, Table, table_of
from splinterjax.servers.preparation import assemble

# Version 1 had a row for every index, and no number of its own.
_VERSION = 2


def _store(node: Any, prefix: str, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    """Put a dataclass's arrays in `tensors`, and return its static fields."""
    settings = {}
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        if field.metadata.get("static"):
            settings[field.name] = value
        elif hasattr(value, "dtype"):
            tensors[prefix + field.name] = np.asarray(value)
    return settings


def _restore(kind: type, prefix: str, tensors: dict[str, np.ndarray], **given: Any) -> Any:
    arrays = {field.name: tensors.get(prefix + field.name) for field in dataclasses.fields(kind)}
    return kind(**(arrays | given))


def to_tensors(
    follows_records: bool, info: DatabaseInfo, plain: Any, forward: Table
) -> dict[str, np.ndarray]:
    """A database's parts as arrays, with its settings as the bytes of a JSON object."""
    tensors = {} if plain is None else {"plain": np.asarray(plain)}
    for number, rows in enumerate(forward.parts):
        _store(rows, f"segment.{number}.", tensors)
    settings = {
        "version": _VERSION,
        "info": _store(info, "info.", tensors),
        "encoding": _store(info.encoding, "encoding.", tensors),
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
    encoding = _restore(Encoding, "encoding.", tensors, **settings["encoding"])
    info = _restore(DatabaseInfo, "info.", tensors, encoding=encoding, **settings["info"])
    info.require_valid()
    parts = [
        _restore(IntegerRows, f"segment.{number}.", tensors)
        for number in range(settings["segments"])
    ]
    forward = table_of(info.layout("scores"), parts)
    return settings["follows_records"], *assemble(info, tensors.get("plain"), forward)
