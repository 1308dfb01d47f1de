"""How much noise a score carries, and how much the client adds. The unit is a reply's last bit.

A score is an exact linear equation in the client's secrets, whose coefficients the server knows.
So a client that passed on exact scores would give the server those secrets, and with them the
rest of the message. It adds noise of its own, wide enough to leave them undetermined.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, UInt32

from splinterjax.schemes.lattice.ring import DEGREE

# Two scores are in a certain order if they differ by this many deviations of their difference.
CERTAIN = 5

# Each record of a block adds this deviation through the errors e, if its norm is the largest.
_FROM_ERRORS = 3.24 * 2**4
# The FFT's rounding adds this for each record too, and the reply's adds it once. Both multiply s.
_FROM_FFT, _FROM_REPLY = 18, 15
# Rounding a record to integers.
_FROM_RECORD = 840
# A record's norm is between a half and the whole of its bound.
_TYPICAL_NORM = 0.7


def to_hide_secret(count: int, block: int, stride: int) -> float:
    """The deviation under which all the scores of `stride` queries leave their one s unknown."""
    through_secret = math.hypot(_FROM_FFT * math.sqrt(min(block, count)), _FROM_REPLY)
    return through_secret * math.sqrt(count * stride / DEGREE)


def client_deviation(count: int, dim: int, block: int, stride: int) -> float:
    """As wide as the noise from e, and wider where there is more than one score for each error.

    A query that has its own s needs no more, since that s hides nothing else.
    """
    to_hide_errors = _TYPICAL_NORM * _FROM_ERRORS * math.sqrt(max(min(block, count), count / dim))
    return max(to_hide_errors, to_hide_secret(count, block, stride) if stride > 1 else 0)


def total_deviation(count: int, dim: int, block: int, stride: int) -> float:
    """The deviation of a score's whole error."""
    from_block = math.hypot(_FROM_ERRORS, _FROM_FFT) * math.sqrt(min(block, count))
    return math.hypot(from_block, _FROM_RECORD, client_deviation(count, dim, block, stride))


def client_noise(words: UInt32[Array, "..."], deviation: Array) -> Int[Array, "..."]:
    """Whole numbers of a bell-shaped distribution: the sum of four uniform draws from each word.

    A single uniform draw has sharp edges, from which the errors could be found much sooner.
    """
    draws = (lax.bitcast_convert_type(words << bits, jnp.int32) >> 2 for bits in (0, 8, 16, 24))
    scale = deviation * jnp.float32(math.sqrt(3) * 2.0**-30)
    return jnp.floor(jnp.asarray(sum(draws), jnp.float32) * scale + 0.5).astype(jnp.int32)
