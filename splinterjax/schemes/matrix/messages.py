"""The messages of the matrix scheme."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.core.pytrees import pytree
from splinterjax.kernels.runtime.padding import padded_size
from splinterjax.schemes.messages import (
    Info,
    Limits,
    Message,
    Request,
    leaf_like,
    require_at_most,
    zeros_like,
)

_MOST_RANK = 16
_FINE_MATRICES_FROM = 256


@pytree
class MatrixSplinters(Request):
    """Z₁ and Z₂. The private matrix is a secret combination of them."""

    large: Float[Array, "*batch n n"]
    small: Float[Array, "*batch k k"]

    operation = "inverse"

    @property
    def slots(self) -> int:
        """How many matrices there are."""
        return math.prod(self.large.shape[:-2])

    def require_within(self, limits: Limits) -> None:
        """Refuse too many matrices, or too large a one."""
        super().require_within(limits)
        require_at_most(self.large.shape[-1], limits.matrix, "The matrix's size", "max_matrix")
        if self.small.shape[-1] > _MOST_RANK:
            raise ValueError(f"`splinters.small` must have at most {_MOST_RANK} rows.")

    def answer_padded(self, respond: Callable[[Any], Any], expected: Any) -> "MatrixReply":
        """Invert one padded matrix at a time, in its own float type."""
        reply, n, k = zeros_like(expected), self.large.shape[-1], self.small.shape[-1]
        with jax.enable_x64(self.large.dtype == np.float64):
            for index in np.ndindex(self.large.shape[:-2]):
                blocks = _with_identity(self.large[index]), _with_identity(self.small[index])
                padded = respond(MatrixSplinters(*blocks))
                reply.large[index] = np.asarray(padded.large)[:n, :n]
                reply.small[index] = np.asarray(padded.small)[:k, :k]
        return reply


@pytree
class MatrixReply(Message):
    """The inverse of each splinter, with its shape and type."""

    large: Float[Array, "*batch n n"]
    small: Float[Array, "*batch k k"]

    def require_valid(self) -> None:
        """Accept NaN too: a singular matrix gives it, and the client's check then refuses that."""


@pytree
class InverterInfo(Info):
    """Says that a server inverts matrices. A client needs to know nothing more of it."""

    requests = (MatrixSplinters,)
    operations = (MatrixSplinters.operation,)

    def reply_like(self, splinters: Any) -> MatrixReply:
        """The reply, with shapes and types for leaves; an error if `splinters` get none."""
        if not isinstance(splinters, MatrixSplinters):
            raise TypeError(f"An Inverter cannot answer {type(splinters).__name__}.")
        large, small = splinters.large, splinters.small
        square = all(z.ndim >= 2 and z.shape[-1] == z.shape[-2] > 0 for z in (large, small))
        if not (square and large.shape[:-2] == small.shape[:-2] and small.shape <= large.shape):
            raise ValueError(
                "`splinters` must have shapes (..., n, n) and (..., k, k) with 1 ≤ k ≤ n, "
                f"not {large.shape} and {small.shape}."
            )
        if large.dtype != small.dtype or large.dtype not in (np.float32, np.float64):
            raise TypeError(
                "`splinters` must both be float32, or both float64, "
                f"not {large.dtype} and {small.dtype}."
            )
        return MatrixReply(*(leaf_like(*z.shape, dtype=z.dtype) for z in (large, small)))

    def examples(self) -> list[Request]:
        """The smallest matrix."""
        like = leaf_like(1, 1, dtype=np.float32)
        return [MatrixSplinters(like, like)]


def inverted_size(n: int) -> int:
    """The size at which a service inverts n rows: a power of two, or one of four in a doubling."""
    spare = n if n <= _FINE_MATRICES_FROM else 0
    return padded_size(max(n, _MOST_RANK), spare, finest=4)


def _with_identity(matrix: Any) -> Any:
    """The matrix as the first of two diagonal blocks, which are inverted independently."""
    padded = np.eye(inverted_size(len(matrix)), dtype=matrix.dtype)
    padded[: len(matrix), : len(matrix)] = matrix
    return padded
