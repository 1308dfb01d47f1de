import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splinterjax.schemes.lattice import LatticeLayout
from splinterjax.schemes.lattice.packing import (
    Packing,
    choose_packing,
    padded_count,
    padded_queries,
)
from splinterjax.schemes.lattice.ring import DEGREE


@pytest.mark.parametrize("width", [1, 4, 2048])
def test_scores_lie_where_the_packing_says(width, rng):
    packing = Packing(count=5, dim=7, queries=3, width=width)
    queries, records = rng.integers(-9, 9, (3, 7)), rng.integers(-9, 9, (5, 7))
    padded = np.pad(records, ((0, packing.blocks * packing.block - 5), (0, 0)))
    sent = np.asarray(packing.query_polynomials(packing.query_chunks(queries)))
    sent = sent.reshape(packing.queries, packing.chunks + 1, -1)
    held = packing.record_polynomials(padded.reshape(packing.blocks, -1, 7))
    products = np.zeros((packing.blocks, packing.queries, DEGREE), int)
    for block, query, chunk in np.ndindex(packing.blocks, packing.queries, packing.chunks):
        full = np.convolve(sent[query, chunk], held[block, chunk])
        low, high = np.split(np.pad(full, (0, 2 * DEGREE - len(full))), 2)
        products[block, query] += low - high
    assert not sent[:, -1].any()
    np.testing.assert_array_equal(packing.by_query(products[..., ::width]), queries @ records.T)


@settings(max_examples=50)
@given(st.integers(1, 10**7), st.integers(1, 10**6), st.integers(1, 10**5))
def test_a_batch_never_costs_more_than_its_queries_alone(count, dim, queries):
    single, batch = choose_packing(count, dim), choose_packing(count, dim, queries)
    assert batch.words <= 1.01 * queries * single.words
    assert single.block % batch.block == 0
    # The number of terms in a coefficient of a product, and so its noise, does not grow.
    assert batch.dim * batch.block <= single.dim * single.block


@pytest.mark.parametrize(
    ("count", "queries", "limit"), [(9000, 1, 0.94e6), (9000, 64, 0.17e6), (10**6, 1, 12.8e6)]
)
@pytest.mark.parametrize("dim", [384, 385])
def test_traffic_per_query(count, dim, queries, limit):
    assert LatticeLayout("scores", count, dim).traffic(queries).total <= limit * queries


@pytest.mark.parametrize(("count", "dim", "most"), [(9000, 384, 24), (384, 9000, 24), (40, 3, 13)])
def test_every_batch_size_shares_one_of_a_few_programs(count, dim, most):
    sizes = {queries: padded_queries(count, dim, queries) for queries in range(1, 1001, 3)}
    programs = {
        dataclasses.replace(choose_packing(count, dim, queries), queries=padded)
        for queries, padded in sizes.items()
    }
    assert all(queries <= padded < 2 * queries for queries, padded in sizes.items())
    assert len(programs) <= most


def test_a_growing_table_seldom_needs_new_programs():
    sizes = {count: padded_count(count, 384) for count in range(10**6, 10**6 + 10**5, 100)}
    assert len(set(sizes.values())) <= 3
    assert all(count <= padded <= 1.07 * count for count, padded in sizes.items())
