import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splinterjax.schemes.lattice import Layout
from splinterjax.schemes.lattice.packing import Packing, choose_packing
from splinterjax.schemes.lattice.ring import DEGREE, centred, to_spectrum


@pytest.mark.parametrize(("width", "stride"), [(1, 1), (2048, 1), (4, 8), (2, 1024)])
def test_scores_lie_where_the_packing_says(width, stride, rng, x64):
    packing = Packing(count=5, dim=7, queries=3, width=width, stride=stride)
    queries, records = rng.integers(-9, 9, (3, 7)), rng.integers(-9, 9, (5, 7))
    padded = np.pad(records, ((0, packing.blocks * packing.block - 5), (0, 0)))
    sent = np.asarray(packing.query_polynomials(packing.query_chunks(queries)))
    sent = sent.reshape(packing.groups, packing.chunks + 1, -1)
    held = np.zeros((packing.chunks, packing.blocks, DEGREE), int)
    held[..., ::stride] = packing.record_polynomials(padded)
    products = np.zeros((packing.groups, packing.blocks, DEGREE), int)
    for group, block, chunk in np.ndindex(packing.groups, packing.blocks, packing.chunks):
        full = np.convolve(sent[group, chunk], held[chunk, block])
        low, high = np.split(np.pad(full, (0, 2 * DEGREE - len(full))), 2)
        products[group, block] += low - high
    assert not sent[:, -1].any()
    scores = jax.jit(lambda p: packing.by_query(centred(packing.scores(to_spectrum(p)))))(products)
    np.testing.assert_array_equal(scores, queries @ records.T)


@settings(max_examples=200)
@given(st.integers(1, 10**7), st.integers(1, 10**6), st.integers(1, 10**5))
def test_a_batch_never_costs_more_than_its_queries_alone(count, dim, queries):
    single, batch = choose_packing(count, dim), choose_packing(count, dim, queries)
    assert batch.words <= queries * single.words
    assert single.block % batch.block == 0
    # The number of terms in a coefficient of a product, and so its noise, does not grow.
    assert batch.dim * batch.block <= single.dim * single.block


@pytest.mark.parametrize(
    ("count", "queries", "limit"), [(9000, 1, 1.2e6), (9000, 64, 0.3e6), (10**6, 1, 14e6)]
)
@pytest.mark.parametrize("dim", [384, 385])
def test_traffic_per_query(count, dim, queries, limit):
    assert Layout("scores", count, dim).traffic(queries).total <= limit * queries
