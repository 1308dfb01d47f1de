"""The tiles and branches that a GPU or TPU would take, run on whatever device there is."""

import jax
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.kernels.runtime import devices, dispatch
from splinterjax.kernels.runtime.devices import on_cpu
from tests.references import gaussians as reference


@pytest.fixture(autouse=True, scope="module")
def _as_accelerator():
    with pytest.MonkeyPatch.context() as patch:
        for module in (devices, dispatch):
            patch.setattr(module, "kind_of", lambda *_: devices.Device.GPU)
        jax.clear_caches()
        assert not on_cpu()
        yield
    jax.clear_caches()


def test_sampling_fitting_and_distances(key):
    f = sj.random_mixture(jax.random.key(0), dim=31, components=9)
    rows = f.sample(jax.random.key(1), 5001)
    fit = sj.fit_mixture(key, rows, 9, init=f, max_steps=0)
    expected = reference.log_prob(reference.to_numpy(f), np.float64(rows)).mean()
    assert fit.log_likelihood == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(rows.mean(axis=0), f.weights @ f.means, atol=0.1)
    pair = rows[:600, :2], rows[:600, :2] ** 2
    expected = reference.distance_statistics(*pair)[1]
    assert sj.distance_correlation(*pair) == pytest.approx(expected, rel=1e-4)


def test_a_query_and_an_inverse(key, rng):
    records = rng.standard_normal((3001, 97))
    scores = sj.inner_products(key, records[0], sj.Database.from_records(records))
    np.testing.assert_allclose(scores, records @ records[0], atol=5e-3)
    matrix = records[:97] + 30 * np.eye(97)
    inverse = sj.inverse(key, matrix, sj.Inverter())
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix), atol=1e-6)
