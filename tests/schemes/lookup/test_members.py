import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splinterjax.schemes.lookup.members import digests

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


def test_a_data_frame_keeps_its_64_bit_integers_beside_floats():
    frame = pd.DataFrame({"id": [2**60 + 1, 7], "weight": [0.5, 2.0], "name": ["a", "b"]})
    for form in (frame, frame.convert_dtypes()):
        assert digests(form, "a") == digests([(2**60 + 1, 0.5, "a"), (7, 2, "b")], "b")
        assert digests(form[["id", "weight"]], "a")[0] != digests([(2**60 + 2, 0.5)], "b")[0]
        assert (
            digests(form[["id"]], "a") == digests(form["id"], "b") == digests([2**60 + 1, 7], "c")
        )


def test_a_mask_that_hides_nothing_changes_nothing():
    assert digests(np.ma.array([1, 2], mask=[0, 0]), "a") == digests([1, 2], "b")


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
        (np.ma.masked_equal([1, -9999], -9999), ValueError, "masked"),
        ([np.ma.masked_equal([1, -9999], -9999)], ValueError, "Item 0.*masked"),
        (pd.Series([2**60 + 1, None], dtype="Int64"), (TypeError, ValueError), "Item 1"),
        (pd.DataFrame({"day": pd.to_datetime(["2020-01-01"]), "n": [1]}), TypeError, "datetime64"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), ValueError, "different names"),
    ],
)
def test_unusable_items(items, error, message):
    with pytest.raises(error, match=message):
        digests(items, "items")
