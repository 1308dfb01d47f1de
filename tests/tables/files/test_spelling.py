import numpy as np
import pyarrow as pa
import pytest

from splinterjax.tables.files import parse_numbers

NAN = np.nan


@pytest.mark.parametrize(
    ("cell", "point", "comma"),
    [
        (" +12 ", 12, 12),
        ("\u22121.5", -1.5, NAN),
        ("1,75", NAN, 1.75),
        ("1,234", 1234, 1.234),
        ("1.234,5", NAN, 1234.5),
        ("1\u202f000", 1000, 1000),
        ("1.096E+03", 1096, NAN),
        (".5e+2", 50, NAN),
        *((cell, NAN, NAN) for cell in ("inf", "1e999", "2020_01", "0x10", "-", ".", "true", None)),
    ],
)
def test_spellings(cell, point, comma):
    found = [parse_numbers(pa.array([cell], "string"), mark)[0] for mark in ("point", "comma")]
    np.testing.assert_array_equal(found, [point, comma])


def test_a_cell_means_the_same_beside_any_other(rng):
    pieces = [*"0019..,eE+- xdf_\n", "inf", "nan"]
    cells = ["".join(rng.choice(pieces, rng.integers(1, 6))) for _ in range(3000)]
    alone = [parse_numbers(pa.array([cell]))[0] for cell in cells]
    np.testing.assert_array_equal(parse_numbers(pa.array(cells)), alone)
    assert np.isfinite(alone).sum() > 200


def test_a_stored_number_is_what_its_text_is():
    for column in (pa.array([0.1, None], "float32"), pa.array([2**63 + 1, None], "uint64")):
        np.testing.assert_array_equal(parse_numbers(column), parse_numbers(column.cast("string")))
    for column in (pa.array([True, False, None]), pa.array(["TRUE", "false", "x"])):
        np.testing.assert_array_equal(parse_numbers(column, booleans=True), [1, 0, NAN])
        assert np.isnan(parse_numbers(column)).all()
