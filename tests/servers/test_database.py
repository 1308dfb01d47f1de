from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.schemes.statistical.vectors import VectorSplinters


@pytest.mark.parametrize(
    ("records", "options", "error", "message"),
    [
        (np.ones(3), {}, ValueError, r"shape \(records, dim\)"),
        (np.ones((0, 3)), {}, ValueError, r"shape \(records, dim\)"),
        ([["a"]], {}, TypeError, "real numbers"),
        ([[1, 2], [3, np.nan]], {}, ValueError, "Record 1 holds NaN"),
        ([[1, 2], [3, np.inf]], {"metric": "cosine"}, ValueError, "Record 1 holds NaN"),
        ([[1, 2], [3, np.nan]], {"metric": "l2"}, ValueError, "Record 1 holds NaN"),
        ([[1, 2]], {"metric": "l1"}, ValueError, "`metric` must be one of"),
        ([[1, 2]], {"noise": -1}, ValueError, "`noise` must be"),
        ([[1, 2]], {"noise": np.nan}, ValueError, "`noise` must be"),
        ([[1, 2]], {"noise": 1, "public": True}, ValueError, "hide nothing"),
    ],
)
def test_bad_records_and_options(records, options, error, message):
    with pytest.raises(error, match=message):
        sj.Database.from_records(records, **options)


def test_info_gives_each_norm_only_to_a_factor_of_two(rng):
    records = rng.normal(size=(50, 3)) * np.logspace(-6, 6, 50)[:, None]
    info = sj.Database.from_records(records, public=True).info
    ratios = np.linalg.norm(records, axis=1) / 2.0 ** np.asarray(info.exponents, float)
    assert np.all((ratios > 0.5) & (ratios < 1.002))
    assert len(jax.tree.leaves(info)) == 1


@pytest.mark.parametrize("count", [1, 3])
def test_the_l2_centre_and_radius_are_no_records_own_figures(count, rng):
    records = rng.standard_normal((count, 3), np.float32) + 5
    prepare = partial(sj.Database.from_records, metric="l2", public=True)
    info, traced = prepare(records).info, jax.jit(prepare)(records).info
    assert not np.isin(info.centre, records).any()
    assert np.log2(info.radius) % 1 == 0
    np.testing.assert_array_equal(info.centre, traced.centre)


def test_real_valued_splinters_need_a_public_database(key):
    records, splinters = np.float32([[1, 2], [3, 4]]), VectorSplinters(jnp.eye(2))
    public = sj.Database.from_records(records, public=True)
    np.testing.assert_array_equal(sj.respond(key, public, splinters).products, records.T)
    assert public.info.reply_like(splinters).products.shape == (2, 2)
    with pytest.raises(ValueError, match="dimension 2"):
        sj.respond(key, public, VectorSplinters(jnp.eye(3)))
    with pytest.raises(ValueError, match="public=True"):
        sj.respond(key, sj.Database.from_records(records), splinters)
    with pytest.raises(TypeError, match="cannot answer"):
        sj.respond(key, public, records)


def test_public_records_are_differentiable_through_real_valued_splinters(key):
    def total(records):
        database = sj.Database.from_records(records, public=True)
        return sj.respond(key, database, VectorSplinters(jnp.eye(2))).products.sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(total))(jnp.eye(2)), np.ones((2, 2)))


@pytest.mark.parametrize("public", [False, True])
def test_writing_to_the_source_array_changes_no_answer(key, public):
    # JAX shares a NumPy array's memory only if it is aligned.
    memory = np.ones(64, np.float32)
    records = memory[-memory.ctypes.data % 64 // 4 :][:32].reshape(16, 2)
    database = jax.block_until_ready(sj.Database.from_records(records, public=public))
    records[:] = 0
    np.testing.assert_allclose(sj.inner_products(key, np.ones((8, 2)), database), 2, atol=1e-3)
