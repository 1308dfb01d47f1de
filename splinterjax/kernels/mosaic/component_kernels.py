"""Mosaic kernels over the components of many mixtures, with one mixture in each lane.

A mixture is an array of shape (components, entries). No matrix of a pair ever reaches memory: a
block forms it in registers. A block of a gradient owns one component, and loops over the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.numerics import ceil_div
from splinterjax.kernels.linalg.lane_algebra import Lanes
from splinterjax.kernels.runtime.devices import has_mosaic
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel

Components = Float[Array, "_ _"]


def _launch(
    body: Callable[..., None], grid: list[int], shape: tuple[int, int], *batch: Array
) -> Array:
    """Run `body(place, *loaders, store)` for each tile of mixtures and each place in `grid`."""
    from splinterjax.kernels.mosaic import launch as mosaic

    count = batch_length(batch)
    tiles = ceil_div(count, mosaic.THREADS)

    def block(place: list[Array], *references: Any) -> None:
        *sources, out = references
        mine = mosaic.tile(place[0])

        def loader(source: Any) -> Callable[..., Any]:
            def entry(row: Array, column: Any) -> Array:
                if source.shape[2] == 1:
                    return mosaic.spread(source[row, column, 0])
                return source[row, column, mine]

            def load(row: Array, column: Any = None) -> Any:
                if column is None:
                    return [entry(row, each) for each in range(source.shape[1])]
                return entry(row, column)

            return load

        def store(row: Array, column: Any, value: Array) -> None:
            out[row, column, mine] = value

        body(place[1:], *map(loader, sources), store)

    in_lanes = [jnp.moveaxis(x, 0, -1) for x in batch]
    in_lanes = [x if x.shape[2] == 1 else mosaic.pad_lanes(x) for x in in_lanes]
    (result,) = mosaic.launch(block, [tiles, *grid], [(*shape, tiles * mosaic.THREADS)], *in_lanes)
    return jnp.moveaxis(result[..., :count], -1, 0)


def plain_each(program: Callable[..., Lanes], results: int, *inputs: Components) -> Components:
    """`program` of each component's entries in every input."""
    return jnp.stack(program(*(list(x.T) for x in inputs)), axis=1)


@kernel(plain_each)
def each(program: Callable[..., Lanes], results: int, *inputs: Array) -> Array:
    """`plain_each`."""
    if not has_mosaic(inputs[0]):
        return each_item(partial(plain_each, program, results), *inputs)

    def body(place: list[Array], *access: Any) -> None:
        for column, value in enumerate(program(*(load(place[0]) for load in access[:-1]))):
            access[-1](place[0], column, value)

    components = inputs[0].shape[1]
    return _launch(body, [components], (components, results), *inputs)


def _crossed(left: Components, right: Components) -> tuple[Lanes, Lanes]:
    shape = len(left), len(right)
    sides = left.T[:, :, None], right.T[:, None]
    a, b = (list(jnp.broadcast_to(side, (len(side), *shape))) for side in sides)
    return a, b


def plain_table(
    entry: Callable[..., Array], rows: int, left: Components, right: Components
) -> Array:
    """`entry` of each of the first `rows` components of `left`, and each of `right`."""
    return entry(*_crossed(left[:rows], right))


@kernel(plain_table)
def table(entry: Callable[..., Array], rows: int, left: Array, right: Array) -> Array:
    """`plain_table`."""
    if not has_mosaic(left):
        return each_item(partial(plain_table, entry, rows), left, right)

    def body(place: list[Array], of_left: Any, of_right: Any, store: Any) -> None:
        store(*place, entry(of_left(place[0]), of_right(place[1])))

    shape = rows, right.shape[1]
    return _launch(body, list(shape), shape, left, right)


def plain_summed_slopes(
    first: int, slopes: Callable[..., Lanes], owners: Array, others: Array, weights: Array
) -> Components:
    """Σ_b `slopes(owners[first + a], others[b], weights[a, b])`, for each row a of `weights`."""
    rows, columns = weights.shape
    terms = slopes(*_crossed(owners[first : first + rows], others[:columns]), weights)
    return jnp.stack([term.sum(axis=1) for term in terms], axis=1)


@kernel(plain_summed_slopes)
def summed_slopes(
    first: int, slopes: Callable[..., Lanes], owners: Array, others: Array, weights: Array
) -> Array:
    """`plain_summed_slopes`, where `slopes` has as many entries as an owner."""
    if not has_mosaic(owners):
        return each_item(partial(plain_summed_slopes, first, slopes), owners, others, weights)
    from splinterjax.kernels.mosaic import launch as mosaic

    def body(place: list[Array], of_owner: Any, of_other: Any, of_weight: Any, store: Any) -> None:
        (a,) = place

        def add(b: Array, totals: Lanes) -> Lanes:
            # The owner is loaded again each time, since registers are scarcer than cache.
            terms = slopes(of_owner(first + a), of_other(b), of_weight(a, b))
            return [total + term for total, term in zip(totals, terms, strict=True)]

        zeros = [mosaic.spread(0.0)] * owners.shape[2]
        for column, value in enumerate(lax.fori_loop(0, weights.shape[2], add, zeros)):
            store(a, column, value)

    count, entries = weights.shape[1], owners.shape[2]
    return _launch(body, [count], (count, entries), owners, others, weights)
