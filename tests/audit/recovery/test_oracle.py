import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splinterjax.audit.recovery import Oracle
from splinterjax.audit.recovery.oracle import Failure, find_grid

RECORDS = np.array([[1, 0, 2], [0, -3, 1], [4, 1, 1]])
QUERY = np.array([[1.0, 1.0, 1.0]])


def test_each_mode_replies_as_described_and_counts_repeats():
    labelled, shuffled, mixture = (Oracle(RECORDS, m) for m in ("labelled", "shuffled", "mixture"))
    assert labelled.ask(QUERY, 600).tolist() == [[3, -2, 6]]
    orders = shuffled.ask(np.repeat(QUERY, 600, axis=0))
    assert (np.sort(orders) == [-2, 3, 6]).all()
    assert len(np.unique(orders, axis=0)) == 6
    scores, counts = np.unique(mixture.ask(QUERY, 600), return_counts=True)
    assert scores.tolist() == [-2, 3, 6]
    np.testing.assert_allclose(counts, 200, atol=40)
    assert labelled.queries == shuffled.queries == mixture.queries == 600


@pytest.mark.parametrize(("mode", "deviation"), [("labelled", 0.25), ("mixture", 0.5)])
def test_noise_is_in_the_records_units(mode, deviation):
    oracle = Oracle(RECORDS / 10, mode, noise=0.5)
    replies = oracle.ask(np.zeros((4000, 3)), repeats=4) * oracle.step
    assert replies.std() == pytest.approx(deviation, rel=0.03)


def test_a_given_grid_rounds_the_records():
    oracle = Oracle([[0.26, -0.9]], grid=0.25)
    assert (oracle.ask(np.eye(2)) * oracle.step).ravel().tolist() == [0.25, -1]


def test_refused_queries_are_not_counted():
    oracle = Oracle(RECORDS, cap=1, budget=2)
    with pytest.raises(Failure, match="cap"):
        oracle.ask(1.01 * QUERY)
    with pytest.raises(Failure, match="over 2"):
        oracle.ask(QUERY, 3)
    assert oracle.queries == 0


@given(st.sampled_from([1e-7, 0.01, 1 / 255, 0.3, 1, 7e5]), st.integers(0, 99))
def test_the_grid_is_found_through_float32(step, seed):
    levels = np.random.default_rng(seed).integers(-200, 200, 500)
    found = find_grid((levels * step).astype(np.float32).astype(float))
    assert found == pytest.approx(step, rel=1e-6)


def test_an_offset_is_not_mistaken_for_a_grid(rng):
    assert find_grid(1e9 + rng.normal(size=(50, 3))) is None
    assert find_grid(1e6 + rng.integers(5, size=(50, 3))) == 1


def test_queries_may_be_lists_of_the_right_width():
    assert Oracle(RECORDS).ask([[1, 1, 1]]).tolist() == [[3, -2, 6]]
    with pytest.raises(ValueError, match="`queries` must have shape"):
        Oracle(RECORDS).ask([1, 1, 1])


def test_real_values_lie_on_no_grid(rng):
    assert find_grid(rng.normal(size=500)) is None


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([1, 2], {}, "shape"),
        ([[1, 2], [np.nan, 1]], {}, "Row 1 of `records`"),
        ([[0, 0]], {}, "nothing to recover"),
        ([[0.1]], {"grid": 1}, "nothing to recover"),
        ([[1]], {"mode": "mixed"}, "`mode`"),
        ([[1]], {"noise": -1}, "`noise`"),
        ([[1]], {"noise": np.nan}, "`noise`"),
        ([[1]], {"cap": 0}, "`cap`"),
    ],
)
def test_bad_input_is_named(records, options, message):
    with pytest.raises(ValueError, match=message):
        Oracle(records, **options)
