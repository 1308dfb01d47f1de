"""The oblivious PRF of RFC 9497, suite ristretto255-SHA512, on libsodium's group.

The client learns the function at its own inputs and nowhere else; the server sees random points.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from splinterjax.core.checks import is_concrete
from splinterjax.keys import bind_key

ELEMENT_BYTES = 32

_CONTEXT = b"OPRFV1-\x00-ristretto255-SHA512"
_TASK_LENGTH = 512
_importing = threading.Lock()


@functools.cache
def _sodium() -> Any:
    """rbcl, whose import unpacks libsodium to a temporary file and would leave it behind."""
    with _importing:
        usual, tempfile.tempdir = tempfile.tempdir, (folder := tempfile.mkdtemp())
        try:
            import rbcl
        except OSError as error:
            raise OSError(
                f"Cannot load libsodium, which items and sets need: {error}. On Linux it needs "
                "glibc 2.33, and a temporary folder (TMPDIR) that is not mounted noexec."
            ) from None
        finally:
            tempfile.tempdir = usual
            # Another thread may have put a file of its own there meanwhile.
            with contextlib.suppress(OSError):
                for library in Path(folder).glob("*.so"):
                    library.unlink()
                os.rmdir(folder)
    return rbcl


def key_bytes(key: jax.Array, label: str) -> bytes:
    """32 secret bytes that follow from a secret key and a label."""
    bound = bind_key(key, label)
    if not is_concrete(bound):
        raise TypeError("Items and sets hold bytes, so use them outside jit and vmap.")
    return np.asarray(jax.random.key_data(bound), "<u4").tobytes()


def to_array(elements: list[bytes]) -> np.ndarray:
    """Elements as the rows of a message's array."""
    return np.frombuffer(b"".join(elements), np.uint8).reshape(-1, ELEMENT_BYTES)


def from_array(elements: np.ndarray) -> list[bytes]:
    """The inverse of `to_array`."""
    return [row.tobytes() for row in np.asarray(elements)]


def _expand(message: bytes, domain: bytes) -> bytes:
    """RFC 9380's expand_message_xmd, for the 64 bytes of one SHA-512 block."""
    tag = domain + _CONTEXT + bytes([len(domain) + len(_CONTEXT)])
    first = hashlib.sha512(bytes(128) + message + b"\x00\x40\x00" + tag).digest()
    return hashlib.sha512(first + b"\x01" + tag).digest()


def _prefixed(data: bytes) -> bytes:
    return len(data).to_bytes(2, "big") + data


def _finish(message: bytes, element: bytes) -> bytes:
    return hashlib.sha512(_prefixed(message) + _prefixed(element) + b"Finalize").digest()


def scalar_from(uniform: bytes) -> bytes:
    """A scalar from 64 random bytes. It is zero, and unusable, with chance 2^-252."""
    return _sodium().crypto_core_ristretto255_scalar_reduce(uniform)


def derive_key(seed: bytes, info: bytes) -> bytes:
    """The server's scalar, from 32 secret bytes and a public label."""
    return scalar_from(_expand(seed + _prefixed(info) + b"\x00", b"DeriveKeyPair"))


def multiply(scalar: bytes, element: bytes) -> bytes:
    """The server's step, for an element from the other party."""
    try:
        return _sodium().crypto_scalarmult_ristretto255(scalar, element)
    except RuntimeError:
        raise ValueError("An element is the identity, or no point of ristretto255.") from None


def blind(scalar: bytes, message: bytes) -> bytes:
    """The client's first step: the message's point, times a fresh scalar."""
    point = _sodium().crypto_core_ristretto255_from_hash(_expand(message, b"HashToGroup-"))
    return multiply(scalar, point)


def finalize(scalar: bytes, message: bytes, evaluated: bytes) -> bytes:
    """The client's last step: the function's 64 bytes, from the server's answer."""
    inverse = _sodium().crypto_core_ristretto255_scalar_invert(scalar)
    return _finish(message, multiply(inverse, evaluated))


def evaluate(key: bytes, message: bytes) -> bytes:
    """The function itself, for the holder of the key."""
    return _finish(message, blind(key, message))


def in_parallel(step: Callable[..., bytes], *columns: Sequence[Any]) -> list[bytes]:
    """`step` across `columns`. libsodium releases the GIL."""

    def task(start: int) -> list[bytes]:
        return list(map(step, *(column[start : start + _TASK_LENGTH] for column in columns)))

    starts = range(0, len(columns[0]), _TASK_LENGTH)
    if len(starts) <= 1:
        return task(0)
    # The Python between calls is about a sixth of the work, so more threads would only queue.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        return [result for results in pool.map(task, starts) for result in results]
