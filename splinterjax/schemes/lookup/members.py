"""Reading the items and indices that users pass, and giving equal values one digest."""

import hashlib
import math
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

from splinterjax.core.arrays import as_host_array, as_real

_EXACT_INTEGERS = 2**53
_TAGGED_FLOAT = np.dtype([("tag", "S1"), ("value", "<f8")])


def _sized(tag: bytes, data: bytes) -> bytes:
    return tag + len(data).to_bytes(8, "little") + data


def _number(value: float) -> bytes:
    if isinstance(value, float) and math.isnan(value):
        raise ValueError("it holds NaN, which equals nothing")
    if _EXACT_INTEGERS <= abs(value) < math.inf:
        return _sized(b"i", hex(int(value)).encode())
    # Adding zero turns -0.0 into 0.0.
    return b"f" + struct.pack("<d", value + 0.0)


def _array(array: np.ndarray) -> bytes:
    if array.ndim == 1 and array.dtype.kind in "biuf" and array.itemsize <= 8:
        tagged = np.empty(len(array), _TAGGED_FLOAT)
        tagged["tag"], tagged["value"] = b"f", array
        if (np.abs(tagged["value"]) < _EXACT_INTEGERS).all():
            tagged["value"] += 0.0
            return _sized(b"r", tagged.tobytes())
    if array.dtype.kind in "mM" or array.dtype.char in "gG":
        raise TypeError(f"it has type {array.dtype}; convert it to text or a plain number")
    return _encode(array.tolist())


def _encode(item: Any) -> bytes:
    if isinstance(item, str):
        return _sized(b"s", item.encode())
    if isinstance(item, bytes | bytearray):
        return _sized(b"s", bytes(item))
    if isinstance(item, int | float):
        return _number(item)
    if isinstance(item, list | tuple):
        return _sized(b"r", b"".join(map(_encode, item)))
    if isinstance(item, np.ndarray | np.generic | Array):
        if np.ma.is_masked(item):
            raise ValueError("it is masked")
        return _array(np.asarray(item))
    raise TypeError(f"it is {type(item).__name__}, not text, bytes, a number or a row of them")


def _rows(values: Any, name: str) -> Any:
    array = as_host_array(values, name)
    return array.tolist() if array.ndim == 1 and array.dtype.kind in "biuf" else array


def as_items(items: Any, name: str) -> Iterable[Any]:
    """A collection's items. Those of an array or a data frame are its rows.

    A frame is read column by column, since one array for all of it would round 64-bit integers.
    With only one column, its items are that column's values.
    """
    if (names := getattr(items, "column_names", getattr(items, "columns", None))) is not None:
        if len(set(names)) < len(names):
            raise ValueError(f"The columns of `{name}` must have different names.")
        columns = [_rows(items[column], name) for column in names]
        return columns[0] if len(columns) == 1 else zip(*columns, strict=True)
    values = _rows(items, name) if hasattr(items, "__array__") else items
    if isinstance(items, str | bytes | bytearray) or not np.iterable(values):
        raise TypeError(f"`{name}` must be a collection of items; put a single one in a list.")
    return values


def as_integers(indices: Any) -> np.ndarray:
    """Indices of any shape, whose range is still to be checked."""
    wanted = np.asarray(as_real(indices, "indices"))
    if wanted.size and wanted.dtype.kind not in "iu":
        raise TypeError(f"`indices` must be integers of at most 64 bits, not {wanted.dtype}.")
    return wanted


def as_indices(indices: Any, count: int) -> np.ndarray:
    """A flat array of indices among `count` records or items."""
    wanted = as_integers(indices).reshape(-1)
    if (outside := wanted[(wanted < 0) | (wanted >= count)]).size:
        raise ValueError(f"{outside[0]} is out of range: `indices` must be from 0 to {count - 1}.")
    return wanted.astype(np.int64)


def digests(items: Iterable[Any], name: str) -> list[bytes]:
    """A digest of each item. Numbers match by value, and text matches its UTF-8 bytes."""
    found = []
    for position, item in enumerate(as_items(items, name)):
        try:
            found.append(hashlib.sha256(_encode(item)).digest())
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"Item {position} of `{name}` is unusable: {error}.") from None
    return found
