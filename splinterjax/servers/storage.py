"""A database as named arrays. The spectra, two thirds of its size, are made again on loading."""

import dataclasses
import json
from typing import Any

import jax
import numpy as np

from splinterjax.kernels.runtime.padding import as_result, resize_rows
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lattice.encoding import FRACTION_BITS, Encoding
from splinterjax.schemes.lattice.table import Rows, Table, table_of
from splinterjax.servers.preparation import with_backward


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
    tensors = {"origin": np.asarray(forward.origin)}
    if plain is not None:
        tensors["plain"] = np.asarray(plain)
    left = info.count
    for number, segment in enumerate(forward.segments):
        rows = jax.device_get(segment.rows)
        _split(resize_rows([rows], min(left, len(rows.labels))), f"segment.{number}.", tensors)
        left -= len(rows.labels)
    settings = {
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
    encoding = _join(Encoding, "encoding.", tensors, **settings["encoding"])
    info = _join(DatabaseInfo, "info.", tensors, encoding=encoding, **settings["info"])
    info.require_valid()
    parts = [_join(Rows, f"segment.{number}.", tensors) for number in range(settings["segments"])]
    forward = table_of(info.layout("scores"), parts, FRACTION_BITS)
    forward = dataclasses.replace(forward, origin=as_result(tensors["origin"]))
    info, plain = jax.tree.map(as_result, (info, tensors.get("plain")))
    return settings["follows_records"], *with_backward(info, plain, forward, None)
