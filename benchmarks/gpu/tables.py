"""A training problem with the shapes of a table decoy's, to count and to time."""

import jax
import jax.numpy as jnp

from splinterjax.tables.training import MeasuredPairs, MeasuredTriples, Problem

PLACES = 6  # on each axis of a 3-way table


def table_problem(columns, bins, components):
    """Independent, uniform columns, with every 2-way table and a 3-way table for each column."""
    owners = jnp.arange(bins) % columns
    membership = jax.nn.one_hot(owners, columns, axis=0)
    shares = 1 / membership.sum(axis=1)[owners]
    cells = jnp.arange(bins**2).reshape(bins, bins)
    pairs = MeasuredPairs(
        cells, jnp.ones((bins, bins)), jnp.outer(shares, shares).ravel(), jnp.ones(bins**2)
    )
    places = jax.nn.one_hot(jnp.arange(bins) // columns % PLACES, PLACES, axis=0)
    groups = jnp.stack(
        [jnp.roll(membership, i, axis=0)[:, None] * places[None] for i in range(3)], axis=1
    )
    triples = MeasuredTriples(
        groups, jnp.full((columns, *[PLACES] * 3), PLACES**-3), jnp.ones(columns)
    )
    start = jax.random.normal(jax.random.key(0), (bins, components))
    return Problem(membership, start, jnp.float32(1e-3), pairs, triples)
