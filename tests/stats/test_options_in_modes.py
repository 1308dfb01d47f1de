"""Other options and closures, traced in the modes whose faults show before anything runs."""

from functools import partial

import jax
import numpy as np
import pytest

import splinterjax as sj

KEY, SECRET = jax.random.key(0), sj.secret_key(bytes(32))


def slopes(covariance, rows):
    def score(rows, weights):
        options = {"covariance": covariance, "restarts": 2}
        return sj.fit_mixture(KEY, rows, 2, weights, **options).mixture.log_prob(rows[0])

    return jax.grad(score, (0, 1))(rows, rows[:, 0] ** 2)[0]


def private_means(covariance, rows):
    labels, options = rows.argmax(axis=1), {"norm": 1, "covariance": covariance}
    return sj.fit_private_classes(SECRET, rows, labels, 2, 2, **options).joint.means


@pytest.mark.parametrize("covariance", ["tied", "spherical"])
@pytest.mark.parametrize(("function", "shape"), [(slopes, (50, 3)), (private_means, (4, 3))])
def test_they_trace_under_shard_map_with_strict_promotion(function, shape, covariance):
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": jax.P("rows"), "out_specs": jax.P("rows")}
    mapped = jax.shard_map(lambda rows: function(covariance, rows), mesh=mesh, **specs)
    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(mapped, np.ones((50, 3), np.float32)).shape == shape


@pytest.mark.parametrize(
    "function",
    [
        lambda f, rows: jax.grad(lambda f: f.log_prob(rows).sum())(f).means,
        lambda f, rows: jax.grad(lambda f: f.log_prob(rows[0]))(f).means,
        lambda f, rows: sj.fit_mixture(KEY, rows, 2, init=f).mixture.means,
    ],
    ids=["gradient", "gradient at a point", "fit"],
)
def test_a_mixture_may_be_closed_over_under_vmap_of_an_explicit_axis(function):
    f = sj.Mixture(np.float32([0.5, 0.5]), np.ones((2, 3), "f"), np.ones((2, 3), "f"))
    with jax.set_mesh(jax.make_mesh((1,), ("tables",), (jax.sharding.AxisType.Explicit,))):
        tables = jax.device_put(np.ones((4, 50, 3), np.float32), jax.P("tables"))
        assert jax.eval_shape(jax.vmap(partial(function, f)), tables).shape == (4, 2, 3)
