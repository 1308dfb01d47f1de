"""Real queries and records as the integers that the ring multiplies, and scores from products.

One pass gives about 20 bits of each product. Each further pass sends the query scaled by another
2^14, against the records' next 14 bits beside their first. That finer product overflows the
modulus, and the client uses the coarser one to undo that. Traced code runs inside `in_float64`.
"""

import math
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from splinterjax.core.arrays import float_type
from splinterjax.core.checks import raise_if
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.linalg.sums import checksum, norms
from splinterjax.kernels.runtime.float64 import from_bits, to_bits
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.packing import Packing
from splinterjax.schemes.lattice.table import FRACTION_BITS, RECORD_BITS, IntegerRows
from splinterjax.schemes.messages import Message

PASS_BITS = 14
# Three passes reach the precision of float64 itself.
MOST_PASSES = 3
# A product of two norms stays below q / 2, with a sixty-fourth to spare for rounding and noise.
QUERY_NORM = 2.0 ** (ring.MODULUS_BITS - 1 - RECORD_BITS) * 63 / 64
# The last bit of a reply's word in the first pass, as a fraction of ‖query‖ × 2^exponent.
UNIT = 2.0 ** (ring.MODULUS_BITS - ring.REPLY_BITS - RECORD_BITS) / QUERY_NORM
NOISE_HEADROOM = 8
# The exponents that stand for a zero record, a removed one, and one that is not finite.
ZERO, REMOVED, NOT_FINITE = -(2**14), -(2**15), 2**14

_LARGEST_EXPONENT = 1000
# For "l2", records beyond this many radii publish the leading bits of their squared norms.
_FAR = 64
# Those bits are a float32's, which overflows a little beyond this many radii.
MOST_RADII = 2.0**60

# Two scores are in a certain order if they differ by this many deviations of their difference.
CERTAIN = 5
# Deviations, in a reply's last bit. Each record of a block adds some noise through the errors e,
# and some through the FFT's rounding. Rounding the record itself to integers adds the rest.
_FROM_ERRORS, _FROM_FFT, _FROM_RECORD = 3.24 * 2**4, 18, 840


def error_deviation(packing: Packing) -> float:
    """The deviation of a product's error, in the last bit of a reply's word."""
    from_block = math.hypot(_FROM_ERRORS, _FROM_FFT) * math.sqrt(min(packing.block, packing.count))
    return math.hypot(from_block, _FROM_RECORD)


def _power_of_two(exponents: Array) -> Array:
    """2^exponents exactly, and zero below float64's range."""
    biased = jnp.clip(exponents.astype(jnp.int64) + 1023, 0, 2046)
    return lax.bitcast_convert_type(biased << 52, jnp.float64)


def _exponent_of(values: Array) -> Array:
    """The least e with `values` < 2^e, for values that are not negative."""
    return (lax.bitcast_convert_type(values, jnp.int64) >> 52) - 1022


def _divided(rows: Array, sizes: Array) -> Array:
    """Unit rows. One that is zero or not finite becomes zeros."""
    is_usable = (sizes > 2.0**-_LARGEST_EXPONENT) & jnp.isfinite(sizes)
    return jnp.where(is_usable[:, None], rows * (1 / sizes)[:, None], 0)


def _dither(columns: int) -> np.ndarray:
    """A fixed pseudo-random fraction per column, so that equal entries round independently."""
    bits = np.arange(columns, dtype=np.uint32)
    for _ in range(3):
        bits = (bits ^ bits >> 15) * np.uint32(0x9E3779B1) + 1
    return (bits[None] >> 8) * 2.0**-24


@pytree
class Encoding(Message):
    """The public rules by which one table's metric becomes a dot product of integers.

    For "l2", vectors are measured from the centre, and (x, r) meets (y, −‖y‖²/2r). With a bias b,
    (x, r) meets (y, b/r). The radius r is a power of two that makes the last column typical.
    """

    centre_bits: UInt32[Array, "dim 2"] | None
    radius_bits: UInt32[Array, " 2"] | None
    metric: str = static()
    passes: int = static()
    noise: float = static()

    @property
    def backward(self) -> "Encoding":
        """The rules for the transposed records, which answer backward queries."""
        return Encoding(None, None, "dot", 1, self.noise)

    def columns(self, dim: int) -> int:
        """The integers in a table's row, for records of `dim` values."""
        return self.passes * (dim + (self.radius_bits is not None))

    def labels(self, exponents: Array, offsets: Array | None) -> UInt32[Array, " count"]:
        """For each record, an odd word that depends on all that turns its product into a score."""
        salt: Any = np.uint32(zlib.crc32(repr((self.metric, self.passes, self.noise)).encode()))
        for row, bits in enumerate((self.radius_bits, self.centre_bits)):
            salt = salt if bits is None else salt + checksum(bits.reshape(-1, 2), row)[0]
        words = exponents.astype(jnp.uint32) + salt
        return 2 * (words if offsets is None else words + offsets) + 1

    def _oriented(self, rows: Array) -> Array:
        if self.centre_bits is not None:
            return rows - from_bits(self.centre_bits)[None]
        if self.metric != "cosine":
            return rows
        sizes = norms(rows)
        return jnp.where(jnp.isfinite(sizes)[:, None], _divided(rows, sizes), jnp.nan)

    def records(
        self, records: Float[Array, "n dim"], bias: Float[Array, "n 1"] | None
    ) -> tuple[IntegerRows, Int[Array, " n"], UInt32[Array, " n"] | None]:
        """A table's rows, the exponents that bound their norms, and for "l2" their offsets.

        An offset is zero, except for a record so far out that its last column would drown the
        others. Then it is the leading bits of ‖y‖²/r², as the bits of a float32.
        """
        rows, offsets = self._oriented(records), None
        if self.radius_bits is not None:
            radius = from_bits(self.radius_bits)
            if bias is None:
                radii = norms(rows) / radius
                squares, step = radii**2, _FAR * _power_of_two(_exponent_of(radii) - 1)
                leading = jnp.where(squares > _FAR**2, jnp.floor(squares / step) * step, 0)
                leading = lax.reduce_precision(leading, exponent_bits=8, mantissa_bits=23)
                offsets = to_bits(leading.astype(jnp.float32))
                last = (leading - squares)[:, None] * (radius / 2)
            else:
                last = bias / radius
            rows = jnp.hstack([rows, last])
        bounds = norms(rows) + NOISE_HEADROOM * self.noise
        # The slack gives rows of norm 1 the same exponent however their last bits fall.
        exponents = jnp.maximum(_exponent_of(bounds * 0.999), -_LARGEST_EXPONENT)
        is_finite = bounds < 2.0**_LARGEST_EXPONENT
        scaled = jnp.where(
            is_finite[:, None], rows * _power_of_two(RECORD_BITS - exponents)[:, None], 0
        )
        deviations = None
        if self.noise:
            deviations = to_bits(
                (self.noise / UNIT * _power_of_two(-exponents)).astype(jnp.float32)
            )
        exponents = jnp.where(is_finite, jnp.where(bounds > 0, exponents, ZERO), NOT_FINITE)
        digits, dither = [], _dither(rows.shape[1])
        for _ in range(self.passes):
            digits.append(jnp.floor((scaled + dither) * 2.0**FRACTION_BITS).astype(jnp.int32))
            scaled = (scaled - (digits[-1] >> FRACTION_BITS)) * 2.0**PASS_BITS
        exponents = exponents.astype(jnp.int16)
        labels = self.labels(exponents, offsets)
        return IntegerRows(jnp.hstack(digits), labels, deviations), exponents, offsets

    @np.errstate(all="ignore")
    def require_storable(self, records: Any, bias: Any = None) -> None:
        """Refuse records that could not join this table, or whose scores would overflow.

        It runs on the host, and needs nothing of the table but these rules.
        """
        rows = np.asarray(records, float)
        raise_if(~np.isfinite(rows).all(axis=1), "Record {index} holds NaN or infinity.")
        largest = min(float(np.finfo(float_type()).max) / 256, 2.0 ** (_LARGEST_EXPONENT - 64))
        radius = 1.0 if self.radius_bits is None else from_bits(np.asarray(self.radius_bits))
        if self.centre_bits is not None:
            rows = rows - from_bits(np.asarray(self.centre_bits))[None]
            largest = min(math.sqrt(largest), MOST_RADII * radius)
        elif bias is not None:
            rows = np.column_stack([rows, bias / radius])
        if self.metric != "cosine":
            raise_if(
                ~(np.linalg.norm(rows / largest, axis=1) < 1),
                f"Record {{index}} is too large for this table, which holds norms up to "
                f"{largest:.0e}" + (" from its centre." if self.metric == "l2" else "."),
            )

    def decode(
        self, values: Any, exponents: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> Float[np.ndarray, "rows columns"]:
        """Some entries of the records that a table's values were made from, on the host.

        A bias is the column after the last. Each entry is rounded to the table's finest step, so
        that zeros and whole numbers come back exactly.
        """
        values, dim = np.asarray(values), values.shape[1] // self.passes
        *coarser, finest = (values[np.ix_(rows, k * dim + columns)] for k in range(self.passes))
        found = (finest + 0.5) * 2.0**-FRACTION_BITS - _dither(dim)[:, columns]
        for digits in reversed(coarser):
            found = found * 2.0**-PASS_BITS + (digits >> FRACTION_BITS)
        bits = min(FRACTION_BITS + PASS_BITS * (self.passes - 1), 30)
        scales, shifts = np.ones(dim), np.zeros(dim)
        if self.centre_bits is not None:
            shifts[:-1] = from_bits(np.asarray(self.centre_bits))
        elif self.radius_bits is not None:
            scales[-1] = from_bits(np.asarray(self.radius_bits))
        steps = np.ldexp(1.0, exponents[rows, None].astype(np.int32) - RECORD_BITS - bits)
        return np.rint(found * 2.0**bits) * steps * scales[None, columns] + shifts[None, columns]

    def queries(self, queries: Float[Array, "n dim"]) -> tuple[Array, Float[Array, "n 2"]]:
        """A row of integers for each query and pass, and each query's norm and ‖x − centre‖².

        A query that is zero or not finite is sent as zeros, and its norm restores the 0 or NaN.
        """
        rows = self._oriented(queries)
        squares = norms(rows) ** 2 if self.metric == "l2" else jnp.zeros(len(rows))
        if self.radius_bits is not None:
            rows = jnp.column_stack([rows, jnp.full(len(rows), from_bits(self.radius_bits))])
        sizes = norms(rows)
        scaled = _divided(rows, sizes) * QUERY_NORM
        finer = [
            jnp.round(scaled * 2.0 ** (PASS_BITS * k)).astype(jnp.int64) for k in range(self.passes)
        ]
        zeros = [jnp.zeros_like(finer[0])] * self.passes
        passes = [jnp.hstack(finer[k::-1] + zeros[k + 1 :]) for k in range(self.passes)]
        integers = jnp.stack(passes, axis=1).reshape(len(rows) * self.passes, -1)
        return integers, jnp.column_stack([jnp.where(jnp.isfinite(sizes), sizes, jnp.nan), squares])

    def unwrap(self, words: Int[Array, "n passes count"]) -> Float[Array, "n count"]:
        """The passes' words as one number each, in units of the last pass's last bit."""
        total = words[:, 0].astype(jnp.float64)
        expected = words[:, 0]
        for k in range(1, self.passes):
            # int32 wraps as the pass did, which leaves the error of the passes before.
            total = total * 2.0**PASS_BITS + (words[:, k] - (expected << PASS_BITS))
            expected = words[:, k]
        return total

    def units(self, sizes: Float[Array, "n 2"], exponents: Array) -> Array:
        """How much of a score the last pass's last bit is, for records with these exponents."""
        unit = UNIT * 2.0 ** (-PASS_BITS * (self.passes - 1)) * (2 if self.metric == "l2" else 1)
        scales = jnp.where(exponents == NOT_FINITE, jnp.nan, _power_of_two(exponents))
        return (unit * sizes[:, :1]) * scales

    def scores(
        self, products: Array, sizes: Array, exponents: Array, offsets: Array | None
    ) -> Array:
        """Scores, from `unwrap`'s products and the sizes that `queries` gave."""
        scores = products * self.units(sizes, exponents[None])
        if offsets is not None and self.radius_bits is not None:
            far = from_bits(offsets, np.float32) * from_bits(self.radius_bits) ** 2
            return scores - sizes[:, 1:] - far[None]
        return scores
