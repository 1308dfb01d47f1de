import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splinterjax.schemes.lookup.entries import pack_row, seal, unpack_row
from splinterjax.schemes.lookup.grid import MOST_CHUNKS, choose_grid
from splinterjax.schemes.messages import ContentError


def grid_for(lengths, step=1):
    return choose_grid("items", step * np.arange(len(lengths)), np.asarray(lengths))


@pytest.mark.parametrize("length", [32, 256])
def test_sealing_a_million_items_adds_under_a_third_to_their_traffic(length):
    plain, sealed = (len(seal(bytes(length), key)) for key in (None, bytes(64)))
    sizes = [grid_for(np.full(10**6, each)).traffic(1).total for each in (plain, sealed)]
    assert sizes[1] <= min(6.5e6, 4 / 3 * sizes[0])


def test_one_long_entry_does_not_inflate_the_rest():
    lengths = np.r_[np.full(10**5, 10), 10**5]
    assert grid_for(lengths).size < 10 * lengths.sum()


@pytest.mark.parametrize("step", [2, 30, 1024])
def test_indices_in_a_regular_pattern_still_fill_the_rows(step):
    lengths = np.full(10**4, 100)
    assert grid_for(lengths, step).size < 1.2 * lengths.sum()


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=50), st.integers(1, 40))
def test_every_batch_stays_within_the_noise_limit_and_the_stored_blocks(lengths, repeats):
    grid = grid_for(np.repeat(lengths, repeats))
    for queries in (1, 10, 1000):
        assert grid.packing(queries).chunks <= MOST_CHUNKS
        assert grid.packing(1).block % grid.packing(queries).block == 0
    assert [i for part in grid.slices(2500) for i in part] == list(range(2500))


def test_a_table_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="at most 2 GiB"):
        grid_for([2**30] * 3)


@given(st.dictionaries(st.integers(0, 2**40), st.binary(max_size=300), min_size=1))
def test_a_row_keeps_its_entries_and_a_short_one_is_refused(entries):
    assert unpack_row(pack_row(entries) + bytes(9)) == entries
    with pytest.raises(ContentError):
        unpack_row(pack_row(entries)[:-1])
