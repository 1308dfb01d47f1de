import math

import jax
import numpy as np
import pytest

from splinterjax.kernels.runtime.float64 import float64_program
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.client import phases
from splinterjax.schemes.lookup import rows
from splinterjax.schemes.lookup.grid import MOST_CHUNKS, Grid
from splinterjax.schemes.lookup.messages import RowsReply


def noise_deviation(chunks):
    """Of a reply word, in units of q, when every word of the table is as large as can be."""
    return math.sqrt(ring.NOISE_COINS / 2 * ring.DEGREE * chunks) * 2**15


def test_the_chance_of_a_wrong_word_is_below_two_to_the_minus_forty():
    # Rounding in the FFT and the reply is allowed as much variance as a quarter of the noise's.
    margin = 2.0 ** (ring.MODULUS_BITS - rows.WORD_BITS - 1)
    variance = 1.25 * noise_deviation(MOST_CHUNKS) ** 2
    per_word = 2 * math.exp(-(margin**2) / (2 * variance))
    assert per_word * 2**40 < 2**-40


def test_the_largest_words_gather_the_noise_that_the_bound_assumes(key, rng):
    grid = Grid("items", 512, 2048)
    packing, words = grid.packing(1), rng.choice(np.int16([-(2**15), 2**15 - 1]), (512, 2048))
    # No row is selected, so the reply is noise alone.
    splinters, secrets = rows.splint_rows(key, grid, [-1])
    reply = rows.answer_rows(grid, rows.cut_into_strips(grid, words), splinters)
    measured = np.std(np.asarray(float64_program(phases)(secrets, *reply, packing=packing), float))
    assert 0.95 < measured * 2**16 / noise_deviation(packing.chunks) < math.sqrt(1.25)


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
        return rows._answer_strip(rows._transform_strip(words, width=width), *operands, width=width)

    with jax.enable_x64(True):
        return jax.jit(answer).trace(strip.words, bodies)


@pytest.mark.parametrize("queries", [1, 32])
def test_any_batch_takes_two_products_with_the_table(queries):
    assert traced_answer(queries).lower().as_text().count("stablehlo.dot_general") == 2


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_servers_step_lowers_for_accelerators(platform):
    text = traced_answer(1).lower(lowering_platforms=(platform,)).as_text()
    assert ('_xla_compute_type = "host"' in text) == (platform == "tpu")
