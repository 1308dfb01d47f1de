"""One byte string for each value that a set can hold, the same for equal values."""

import hashlib
import math
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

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
        return _array(np.asarray(item))
    raise TypeError(f"it is {type(item).__name__}, not text, bytes, a number or a row of them")


def digests(items: Iterable[Any], name: str) -> list[bytes]:
    """A digest of each item. Numbers match by value, and text matches its UTF-8 bytes."""
    # Arrays and data frames are collections of rows.
    values: Any = np.asarray(items) if hasattr(items, "__array__") else items
    if isinstance(items, str | bytes | bytearray) or not np.iterable(values):
        raise TypeError(f"`{name}` must be a collection of items; put a single one in a list.")
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        values = values.tolist()
    found = []
    for position, item in enumerate(values):
        try:
            found.append(hashlib.sha256(_encode(item)).digest())
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"Item {position} of `{name}` is unusable: {error}.") from None
    return found
