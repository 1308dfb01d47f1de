"""Inverses and linear systems, with the cubic work done by a server."""

import jax.numpy as jnp
from jax import Array

from splinterjax.core.arrays import ArrayLike, as_real, float_type
from splinterjax.schemes.matrix import InverterInfo, splint_matrix
from splinterjax.schemes.matrix.client import require_sides, require_square
from splinterjax.schemes.protocol import Server, ask, server_info, unsplint


def inverse(key: Array, matrix: ArrayLike, server: Server) -> Array:
    """Invert matrices on a server, for O(n² log n) work of the caller's own.

    Rows and columns of very different sizes are scaled first. The server learns n and the ratios
    of the scaled matrix's singular values, and the result is checked to a relative error of
    max(10·cond, 100)·ε in those scales. One request is sent, whatever the reply, and a gradient
    asks the server nothing more.

    Args:
        key: From `sj.secret_key()`.
        matrix: Real matrices of shape (..., n, n).
        server: An `Inverter`, or a remote server that holds one.

    Returns:
        The inverses, of the same shape.

    Raises:
        ValueError: If a matrix is singular or not finite, or the reply is wrong. Under `jit` that
            matrix's result is NaN.

    >>> sj.inverse(sj.secret_key(), [[2.0, 1.0], [1.0, 1.0]], sj.Inverter()).round(2).tolist()
    [[1.0, -1.0], [-1.0, 2.0]]
    """
    server_info(server, InverterInfo)
    splinters, secret = splint_matrix(key, matrix)
    return unsplint(secret, ask(key, server, splinters))


def solve(key: Array, matrix: ArrayLike, rhs: ArrayLike, server: Server) -> Array:
    """Solve `matrix @ x == rhs` on a server, which never sees `rhs`.

    The result is checked as that of `inverse` is. Prefer this to multiplying by an inverse: it is
    faster and more accurate, and its gradient takes O(n²) work for each column.

    Args:
        key: From `sj.secret_key()`.
        matrix: Real matrices of shape (..., n, n).
        rhs: One vector (n,), or columns (..., n, m) whose leading axes broadcast as in NumPy.
        server: An `Inverter`, or a remote server that holds one.

    Returns:
        The solutions x, of shape (..., n) for one vector and otherwise (..., n, m).

    Raises:
        ValueError: If a matrix is singular, an input is not finite, or the reply is wrong. Under
            `jit` the solution is NaN.

    >>> sj.solve(sj.secret_key(), [[2.0, 1.0], [1.0, 1.0]], [4.0, 3.0], sj.Inverter()).round(2)
    Array([1., 2.], dtype=float32)
    """
    server_info(server, InverterInfo)
    matrices, sides = as_real(matrix, "matrix"), as_real(rhs, "rhs")
    require_square(matrices.shape)
    dtype = float_type(matrices, sides)
    sides = require_sides(sides, matrices.shape, dtype)
    splinters, secret = splint_matrix(key, jnp.asarray(matrices, dtype))
    return secret.solve(ask(key, server, splinters), sides)
