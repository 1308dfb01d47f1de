"""Answering requests of any shape with a few compiled programs.

XLA compiles and keeps one program for each shape. So a request is padded to the next of a few
sizes, and the padding's answers are cut from the reply. They never leave the server.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from splinterjax.core.integers import ceil_div
from splinterjax.schemes.lattice import LatticeReply, LatticeSplinters, Layout
from splinterjax.schemes.lattice.client import receipt
from splinterjax.schemes.matrix import MatrixReply, MatrixSplinters
from splinterjax.schemes.protocol import Server
from splinterjax.schemes.vectors import VectorReply, VectorSplinters
from splinterjax.service.catalogue import MOST_RANK

_VECTOR_TILE = 256
_FINE_MATRICES_FROM = 256


def answer_padded(server: Server, key: Array, request: Any, expected: Any) -> Any:
    """`server`'s reply to a checked request, as NumPy arrays of the `expected` shapes."""
    if isinstance(request, LatticeSplinters):
        return _answer_lattice(server, key, request, expected)
    if not isinstance(request, MatrixSplinters | VectorSplinters):
        return server.respond(key, request)
    reply = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), expected)
    fill: Any = _fill_inverses if isinstance(request, MatrixSplinters) else _fill_products
    with jax.enable_x64(jax.tree.leaves(request)[0].dtype == np.float64):
        fill(server, key, request, reply)
    return reply


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _pad(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    widths = [(0, new - old) for old, new in zip(array.shape, shape, strict=True)]
    return array if array.shape == shape else np.pad(array, widths)


def _crop(array: Array, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(array)[tuple(map(slice, shape))]


@functools.lru_cache(maxsize=4096)
def padded_queries(layout: Layout, queries: int) -> int:
    """The most queries that are packed as these are, in up to the next power of two of groups."""
    packing = layout.packing(max(queries, 1))
    for groups in range(_power_of_two(packing.groups), packing.groups - 1, -1):
        larger = layout.packing(groups * packing.stride)
        if dataclasses.replace(larger, queries=packing.queries) == packing:
            return larger.queries
    return packing.queries


def _answer_lattice(
    server: Server, key: Array, request: Any, expected: LatticeReply
) -> LatticeReply:
    layout = Layout(request.operation, request.count, request.dim)
    like = layout.splinters_like(padded_queries(layout, request.queries))
    bodies: Any = _pad(request.bodies, like.bodies.shape)
    padded = server.respond(key, dataclasses.replace(like, seed=request.seed, bodies=bodies))
    reply = jax.tree.map(lambda array, leaf: _crop(array, leaf.shape), padded, expected)
    return dataclasses.replace(reply, receipt=receipt(request.seed, reply.masks))


def padded_size(n: int) -> int:
    """A power of two for small matrices, and one of four sizes in each doubling for large ones."""
    if n <= _FINE_MATRICES_FROM:
        return max(_power_of_two(n), MOST_RANK)
    step = _power_of_two(n) // 8
    return step * ceil_div(n, step)


def _with_identity(matrix: np.ndarray) -> Any:
    """The matrix as the first of two diagonal blocks, which are inverted independently."""
    size = padded_size(len(matrix))
    padded = _pad(matrix, (size, size))
    if size > len(matrix):
        np.fill_diagonal(padded[len(matrix) :, len(matrix) :], 1)
    return padded


def _fill_inverses(server: Server, key: Array, request: Any, reply: Any) -> None:
    for index in np.ndindex(request.large.shape[:-2]):
        blocks = _with_identity(request.large[index]), _with_identity(request.small[index])
        padded: MatrixReply = server.respond(key, MatrixSplinters(*blocks))
        reply.large[index] = _crop(padded.large, reply.large.shape[-2:])
        reply.small[index] = _crop(padded.small, reply.small.shape[-2:])


def _fill_products(server: Server, key: Array, request: Any, reply: Any) -> None:
    vectors = request.vectors.reshape(-1, request.vectors.shape[-1])
    products = reply.products.reshape(len(vectors), reply.products.shape[-1])
    for start in range(0, max(len(vectors), 1), _VECTOR_TILE):
        rows = slice(start, start + _VECTOR_TILE)
        length = max(_power_of_two(len(vectors[rows])), _VECTOR_TILE // 8)
        tile: Any = _pad(vectors[rows], (length, vectors.shape[1]))
        padded: VectorReply = server.respond(key, VectorSplinters(tile))
        products[rows] = _crop(padded.products, products[rows].shape)
    if reply.squared_norms is not None:
        reply.squared_norms[...] = padded.squared_norms
