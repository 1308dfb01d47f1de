"""The oblivious PRF of RFC 9497, suite ristretto255-SHA512, on libsodium's group.

The client learns the function at its own inputs and nowhere else; the server sees random points.
This file also runs as a worker process, so it imports nothing of JAX or of this package.
"""

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ELEMENT_BYTES = 32

_CONTEXT = b"OPRFV1-\x00-ristretto255-SHA512"
_OUTPUT_BYTES = 64
_TASK_LENGTH = 512
# About a second of work, which repays the start of a process.
_PROCESS_LENGTH = 2**14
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


def scalar_multiply(scalar: bytes, element: bytes) -> bytes:
    """The server's step, for an element from the other party."""
    try:
        return _sodium().crypto_scalarmult_ristretto255(scalar, element)
    except RuntimeError:
        raise ValueError("An element is the identity, or no point of ristretto255.") from None


def blind(scalar: bytes, message: bytes) -> bytes:
    """The client's first step: the message's point, times a fresh scalar."""
    point = _sodium().crypto_core_ristretto255_from_hash(_expand(message, b"HashToGroup-"))
    return scalar_multiply(scalar, point)


def finalize(scalar: bytes, message: bytes, evaluated: bytes) -> bytes:
    """The client's last step: the function's 64 bytes, from the server's answer."""
    inverse = _sodium().crypto_core_ristretto255_scalar_invert(scalar)
    return _finish(message, scalar_multiply(inverse, evaluated))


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


def cut_into(data: bytes, length: int) -> list[bytes]:
    """Consecutive parts of one length."""
    return [data[start : start + length] for start in range(0, len(data), length)]


def evaluate_all(key: bytes, messages: Sequence[bytes]) -> list[bytes]:
    """`evaluate` at messages of one length. Threads wait for the GIL, so many go to processes."""
    workers = min(os.cpu_count() or 1, len(messages) // _PROCESS_LENGTH)
    if workers < 2:
        return in_parallel(functools.partial(evaluate, key), messages)
    # Not multiprocessing, whose workers would run the caller's script again, or fork JAX.
    command = [sys.executable, "-P", __file__, str(len(messages[0]))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def share(number: int) -> bytes:
        own = messages[number * len(messages) // workers : (number + 1) * len(messages) // workers]
        return subprocess.check_output(command, input=b"".join([key, *own]), env=environment)

    with ThreadPoolExecutor(workers) as pool:
        return cut_into(b"".join(pool.map(share, range(workers))), _OUTPUT_BYTES)


if __name__ == "__main__":
    _key, _messages = sys.stdin.buffer.read(ELEMENT_BYTES), sys.stdin.buffer.read()
    _outputs = [evaluate(_key, message) for message in cut_into(_messages, int(sys.argv[1]))]
    sys.stdout.buffer.write(b"".join(_outputs))
