import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splinterjax.kernels.runtime.float64 import wide_program
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.client import phases
from splinterjax.schemes.lattice.server import answer
from splinterjax.schemes.lattice.table import make_table
from splinterjax.schemes.lookup import entries
from splinterjax.schemes.lookup.items import seal


def noise_deviation(chunks):
    """Of a reply word, in units of q, when every word of the table is as large as can be."""
    return math.sqrt(ring.NOISE_COINS / 2 * ring.DEGREE * chunks) * 2**15


def test_the_chance_of_a_wrong_word_is_below_two_to_the_minus_forty():
    # Rounding in the FFT and the reply is allowed as much variance as a quarter of the noise's.
    margin = 2.0 ** (ring.MODULUS_BITS - entries.WORD_BITS - 1)
    variance = 1.25 * noise_deviation(entries.MOST_CHUNKS) ** 2
    per_word = 2 * math.exp(-(margin**2) / (2 * variance))
    assert per_word * 2**40 < 2**-40


def test_the_largest_words_gather_the_noise_that_the_bound_assumes(key, rng):
    layout = (grid := entries.Grid("items", 400, 2048)).layout
    packing = layout.packing(1)
    words = rng.choice(np.int16([-(2**15), 2**15 - 1]), (layout.count, layout.dim))
    table = make_table("items", words)
    # No row is selected, so the reply is noise alone.
    splinters, secrets = entries.splint_rows(key, grid, np.array([-1]))
    reply = answer(key, table, splinters)
    noise = wide_program(phases)(secrets, reply.masks, reply.bodies, packing=packing)
    measured = np.std(np.asarray(noise, float)) * 2**16
    assert 0.95 < measured / noise_deviation(packing.chunks) < math.sqrt(1.25)


@pytest.mark.parametrize("length", [32, 256])
def test_sealing_a_million_items_adds_under_a_third_to_their_traffic(length):
    def traffic(size, spare):
        return entries.choose_grid("items", np.full(10**6, size), spare).traffic(1).total

    sealed = len(entries.with_length(seal(bytes(length), bytes(64))))
    assert traffic(sealed, 0.02) <= min(6e6, 4 / 3 * traffic(4 + length, 0))


def test_one_long_entry_does_not_inflate_the_rest():
    lengths = np.r_[np.full(10**5, 10), 10**5]
    grid = entries.choose_grid("items", lengths)
    assert 2 * grid.rows * grid.words < 10 * lengths.sum()


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=50), st.integers(1, 40))
def test_every_grid_holds_its_rows_within_the_noise_limit(lengths, repeats):
    lengths = np.repeat(lengths, repeats)
    grid = entries.choose_grid("items", lengths)
    assert np.bincount(np.arange(len(lengths)) % grid.rows, lengths).max() <= 2 * grid.words
    assert grid.layout.packing(1).chunks <= entries.MOST_CHUNKS
    assert [i for part in grid.slices(2500) for i in part] == list(range(2500))


def test_a_table_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="at most 2 GiB"):
        entries.choose_grid("items", np.full(3, 2**30))


def test_a_row_whose_lengths_overrun_it_is_refused():
    with pytest.raises(ValueError, match="does not hold a row"):
        entries.places_in(bytes([1, 7, 5, 0]), 2)
