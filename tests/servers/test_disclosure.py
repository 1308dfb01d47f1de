import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import splinterjax as sj
from splinterjax.servers.disclosure import describe_exposure, rebuilt_cosines, slots_for_exact

DIGITS = load_digits().data


def test_the_cosines_are_those_of_a_client_that_asks_along_principal_axes(key):
    public, records = DIGITS[1500:], DIGITS[:1500]
    axes = PCA(8).fit(public)
    scores = np.asarray(sj.inner_products(key, axes.components_, sj.Database.from_records(records)))
    rebuilt = axes.inverse_transform(scores.T - (axes.components_ @ axes.mean_)[None])
    norms = np.linalg.norm(rebuilt, axis=1) * np.linalg.norm(records, axis=1)
    none, some, every = rebuilt_cosines(records, [0, 8, 64])
    assert some == pytest.approx(np.median((rebuilt * records).sum(axis=1) / norms), abs=0.01)
    assert none < some - 0.1 < every == 1


@pytest.mark.parametrize("count", [1, 2, 6, 3000])
def test_records_with_no_structure_lose_one_direction_for_each_slot(count, rng):
    (cosine,) = rebuilt_cosines(rng.normal(size=(count, 400)) * 1e200, [300])
    assert cosine == pytest.approx(0.75**0.5, abs=0.15 if count < 10 else 0.01)


def test_a_coarse_grid_lowers_the_slots_that_give_everything(rng):
    assert slots_for_exact(DIGITS / 10 + 3) == 10
    assert slots_for_exact(DIGITS + rng.normal(size=DIGITS.shape)) == 64
    assert slots_for_exact(np.ones((3, 5))) == 1


def test_the_owner_is_told_in_one_sentence():
    database = sj.Database.from_records(DIGITS[:1500], "l2")
    assert "20 slots gives every record away" in describe_exposure(database, 20)
    assert "median cosine of 0.7" in describe_exposure(database, 5)
    assert "nothing" in describe_exposure(database, 0)
    assert "nothing" in describe_exposure(database.remove(np.arange(1500)), 5)
    assert "public" in describe_exposure(sj.Database.from_records(DIGITS[:1500], public=True), 1)
