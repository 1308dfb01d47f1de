"""Sharing a run among several processes, of which only the first touches its folder."""

import builtins
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from splinterjax.core.numerics import round_up
from splinterjax.decoys.storage import Tensors

_SHARED_ERRORS = OSError, ValueError, TypeError, Exception


def _broadcast(payload: bytes) -> bytes:
    """The first process's bytes."""

    def sent(own: bytes) -> bytes:
        shared = multihost_utils.broadcast_one_to_all(np.frombuffer(own, np.uint8))
        return np.asarray(shared, np.uint8).tobytes()

    length = int.from_bytes(sent(len(payload).to_bytes(8)))
    # With padding, payloads of about one size share a compiled program.
    return sent(payload.ljust(round_up(length, 4096)))[:length]


def on_first_host(function: Callable[[], dict[str, Any] | None]) -> Tensors:
    """Call `function` in the first process, and give its named arrays or its error to them all."""
    if jax.process_count() == 1:
        return function() or {}
    if jax.process_index() == 0:
        try:
            arrays = {name: np.asarray(x, order="C") for name, x in (function() or {}).items()}
        except Exception as error:
            kind = next(each for each in _SHARED_ERRORS if isinstance(error, each))
            _broadcast(f"{kind.__name__}:{error}".encode(errors="replace"))
            raise
        _broadcast(b":" + safetensors.numpy.save(arrays))
        return arrays
    failure, _, content = _broadcast(b"").partition(b":")
    if failure:
        raise getattr(builtins, failure.decode())(content.decode())
    return safetensors.numpy.load(content)


def gathered(array: Any) -> Any:
    """All of an array that is spread over processes, in each of them. Any other is kept."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return array
