import math

import jax
import numpy as np
import pytest

from splinterjax.kernels.runtime.float64 import float64_program
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.client import phases
from splinterjax.schemes.lattice.packing import Packing
from splinterjax.schemes.lookup import rows
from splinterjax.schemes.lookup.grid import MOST_CHUNKS, Grid
from splinterjax.schemes.lookup.messages import RowsReply


def noise_deviation(chunks):
    """Of a reply word, in units of q, when every word of the table is as large as can be."""
    from_errors = ring.NOISE_COINS / 2 * ring.DEGREE * chunks * 2.0**30
    from_masks = 2 / 3 * ring.DEGREE * 2.0**48 / 12
    # The FFT's rounding is allowed as much variance as the errors have.
    return math.sqrt(2 * from_errors + from_masks)


def test_the_chance_of_a_wrong_word_is_below_two_to_the_minus_58():
    margin = 2.0 ** (ring.MODULUS_BITS - rows.WORD_BITS - 1)
    assert 2 * math.exp(-((margin / noise_deviation(MOST_CHUNKS)) ** 2) / 2) < 2**-58


def test_the_largest_words_gather_the_noise_that_the_bound_assumes(key, rng, monkeypatch):
    # The most chunks that a query may have, in a table that stays small.
    grid, packing = Grid("items", MOST_CHUNKS, 4096), Packing(4096, MOST_CHUNKS, 1, width=1)
    monkeypatch.setattr(Grid, "packing", lambda *_: packing)
    words = rng.choice(np.int16([-(2**15), 2**15 - 1]), (grid.rows, grid.words))
    # No row is selected, so the reply is noise alone.
    splinters, secrets = rows.splint_rows(key, grid, [-1])
    masks, bodies = rows.answer_rows(grid, rows.cut_into_strips(grid, words), splinters)
    noise = float64_program(phases)(secrets, rows._unpack_masks(masks), bodies, packing=packing)
    assert 0.9 < np.std(np.asarray(noise, float)) * 2**16 / noise_deviation(MOST_CHUNKS) < 1


@pytest.mark.parametrize(
    ("shape", "queries", "is_repacked"),
    [
        ((1, 5000), 1, False),
        ((9000, 3), 2, False),
        ((301, 1001), 9, False),
        ((301, 999), 200, True),
    ],
)
def test_the_selected_rows_come_back_exactly(shape, queries, is_repacked, key, rng):
    grid, words = Grid("items", *shape), rng.integers(-(2**15), 2**15, shape, np.int16)
    assert (grid.packing(queries).width > grid.packing(1).width) == is_repacked
    wanted = rng.integers(grid.rows, size=queries)
    splinters, secrets = rows.splint_rows(key, grid, wanted.tolist())
    reply = RowsReply(*rows.answer_rows(grid, rows.cut_into_strips(grid, words), splinters), None)
    assert rows.read_rows(grid, secrets, reply) == [row.tobytes() for row in words[wanted]]


def traced_answer(queries):
    grid = Grid("items", 512, 2048)
    width, (strip, *_) = (
        grid.packing(1).width,
        rows.cut_into_strips(grid, np.ones((512, 2048), "i2")),
    )
    bodies = np.zeros((queries, grid.packing(1).chunks, ring.PACKED_WORDS), np.uint32)

    def answer(words, bodies):
        operands = rows._receive(np.zeros(8, np.uint32), bodies, width=width)
        return rows._answer_strip(rows._transform_strip(words, width=width), operands, width=width)

    with jax.enable_x64(True):
        return jax.jit(answer).trace(strip.words, bodies)


@pytest.mark.parametrize("queries", [1, 2, 32])
def test_any_batch_takes_at_most_two_products_with_the_table(queries):
    assert traced_answer(queries).lower().as_text().count("stablehlo.dot_general") == min(
        queries, 2
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_servers_step_lowers_for_accelerators(platform):
    text = traced_answer(1).lower(lowering_platforms=(platform,)).as_text()
    assert ('_xla_compute_type = "host"' in text) == (platform == "tpu")
