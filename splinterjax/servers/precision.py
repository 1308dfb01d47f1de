"""How many passes a database's records need, judged by the gaps between their nearest scores."""

import math

import numpy as np
from jaxtyping import Float, Int

from splinterjax.kernels.runtime.float64 import read_float64
from splinterjax.schemes.lattice import Layout
from splinterjax.schemes.lattice.encoding import MOST_PASSES, PASS_BITS, UNIT, Encoding
from splinterjax.schemes.lattice.noise import CERTAIN, total_deviation

_NEIGHBOURS = 10
# These bound the work: the values that are searched, and their products with the probes.
_MOST_VALUES, _MOST_PRODUCTS = 2**23, 2**30
_FEWEST_PROBES, _MOST_PROBES = 32, 128
# float32 could not tell scores apart that differ by less than this share of themselves.
_FLOAT32_TIE = 2.0**-20
# Unit vectors closer than this, squared, point the same way but for their rounding.
_SAME_DIRECTION = 2.0**-40
# All but this share of the gaps must be resolved. Narrower records must be so with room to spare,
# since a pass costs them little, and so must any that need a second pass at all.
_UNRESOLVED_SHARE, _WIDE, _SPARE = 0.05, 100, 1000


def sample_step(count: int, dim: int) -> int:
    """The spacing of the records that are measured."""
    return math.ceil(count * (dim + 8) / _MOST_VALUES)


def _gaps_over_errors(
    encoding: Encoding,
    rows: Float[np.ndarray, "n dim"],
    bounds: Float[np.ndarray, " n"],
    radius: float,
) -> np.ndarray:
    """Search with some of the rows. Each gap between neighbours, over ‖query‖ × their bounds."""
    count = np.clip(
        _MOST_PRODUCTS // (len(rows) * (rows.shape[1] + 256)), _FEWEST_PROBES, _MOST_PROBES
    )
    probes = rows[:: math.ceil(len(rows) / count)]
    is_distance = encoding.metric != "dot"
    scores = probes @ rows.T - is_distance * np.einsum("ij,ij->i", rows, rows)[None] / 2
    kept = min(_NEIGHBOURS + 1, len(rows))
    nearest = np.argpartition(scores, -kept, axis=1)[:, -kept:]
    # Again from each pair alone, so that equal records tie exactly and close ones lose no digits.
    pairs = rows[nearest] - probes[:, None] if is_distance else rows[nearest] * probes[:, None]
    scores = -(pairs**2).sum(axis=2) / 2 if is_distance else pairs.sum(axis=2)
    order = np.argsort(scores, axis=1)
    scores, bounds = (np.take_along_axis(x, order, axis=1) for x in (scores, bounds[nearest]))
    gaps = np.diff(scores, axis=1)
    norms = np.hypot(np.linalg.norm(probes, axis=1, keepdims=True), radius)
    floor = _SAME_DIRECTION if encoding.metric == "cosine" else 0
    is_real = gaps > _FLOAT32_TIE * np.abs(scores[:, 1:]) + floor
    return (gaps / (norms * np.hypot(bounds[:, 1:], bounds[:, :-1])))[is_real]


@np.errstate(all="ignore")
def passes_needed(
    encoding: Encoding,
    count: int,
    records: Float[np.ndarray, "n dim"],
    exponents: Int[np.ndarray, " n"],
) -> tuple[int, bool]:
    """The passes for `count` records, from a sample, and whether they resolve most of its gaps."""
    rows, dim = records, records.shape[1]
    if encoding.centre_bits is not None:
        rows = rows - read_float64(encoding.centre_bits)[None]
    if encoding.metric == "cosine":
        rows = rows / np.abs(rows).max(axis=1, keepdims=True)
        rows = np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    # In units of the largest record, no product overflows.
    largest = int(exponents.max())
    rows, bounds = np.ldexp(rows, -largest), np.ldexp(1.0, exponents.astype(np.int32) - largest)
    radius = (
        0
        if encoding.radius_bits is None
        else np.ldexp(read_float64(encoding.radius_bits), -largest)
    )
    ratios = _gaps_over_errors(encoding, rows, bounds, radius)
    if not ratios.size:
        return 1, True
    packing = Layout("scores", count, encoding.columns(dim) // encoding.passes).packing(1)
    ratios /= CERTAIN * UNIT * total_deviation(count, packing.dim, packing.block, stride=1)
    finest, typical = np.quantile(ratios, [_UNRESOLVED_SHARE, 0.5], method="higher")
    if finest >= max(_WIDE / dim, 1):
        return 1, True
    passes = 2 if finest * 2.0**PASS_BITS >= _SPARE else MOST_PASSES
    return passes, bool(typical * 2.0 ** (PASS_BITS * (passes - 1)) >= 1)
