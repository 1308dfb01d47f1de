import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splinterjax.schemes.members import digests

# Values in one row are equal, and no others.
EQUAL = [
    [1, 1.0, True, np.int8(1), np.uint64(1), np.float16(1), np.array(1, jnp.bfloat16)],
    [0, 0.0, -0.0, np.float32(-0.0)],
    [0.5, np.float32(0.5)],
    [0.1],
    [np.float32(0.1), float(np.float32(0.1))],
    [2**60, 2.0**60, np.int64(2**60), np.float32(2**60)],
    [2**60 + 1, np.uint64(2**60 + 1)],
    [10**400],
    [np.inf, np.float16("inf")],
    ["1", b"1", np.str_("1"), bytearray(b"1")],
    ["é", "é".encode()],
    ["", b""],
    [[], (), np.zeros(0)],
    [[1], np.ones(1)],
    [(1, 0), np.int8([1, 0]), np.float32([1, -0.0]), [np.int16(1), 0.0]],
    [[2**60 + 1, 1], np.int64([2**60 + 1, 1])],
    [[[1], [0]], np.int32([[1], [0]])],
    [("ab", "c"), np.array(["ab", "c"])],
    [("a", "bc")],
]


def test_equal_values_match_and_no_others():
    found = [set(digests(row, "items")) for row in EQUAL]
    assert [len(each) for each in found] == [1] * len(EQUAL)
    assert len(set.union(*found)) == len(EQUAL)


@settings(max_examples=200)
@given(st.integers(-(2**64), 2**64), st.floats(allow_nan=False), st.booleans())
def test_numbers_match_exactly_when_python_says_so(integer, other, rounded):
    real = float(integer) if rounded else other
    assert (digests([integer], "a") == digests([real], "b")) == (integer == real)


def test_an_arrays_items_are_its_rows():
    assert digests(jnp.arange(4).reshape(2, 2), "a") == digests([(0, 1), (2, 3)], "b")
    assert digests(np.arange(2.0), "a") == digests(iter(range(2)), "b")


@pytest.mark.parametrize(
    ("items", "error", "message"),
    [
        ("abc", TypeError, "in a list"),
        (7, TypeError, "in a list"),
        (np.array(7), TypeError, "in a list"),
        ([1, None], TypeError, "Item 1 of `items`.*NoneType"),
        ([1j], TypeError, "complex"),
        (np.array(["2020-01-01"], "M8[ns]"), TypeError, "datetime64"),
        (np.array([[1, np.nan]]), ValueError, "NaN"),
    ],
)
def test_unusable_items(items, error, message):
    with pytest.raises(error, match=message):
        digests(items, "items")
