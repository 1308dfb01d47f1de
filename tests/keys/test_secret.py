import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import splinterjax as sj
from splinterjax.kernels.crypto.chacha import block_function
from splinterjax.keys import require_key, require_secret_key


def words(text):
    return jnp.asarray(np.frombuffer(bytes.fromhex(text), "<u4"))


def test_block_matches_rfc_8439_section_2_3_2():
    inputs = words("01000000" + "000000090000004a00000000")
    block = block_function(words(bytes(range(32)).hex())[:, None], inputs[:, None])
    assert np.asarray(block).tobytes().hex() == (
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
    )


@pytest.mark.parametrize("width", [8, 16, 32, 64])
def test_bits_are_the_keystream_of_rfc_8439_appendix_a_1(key, x64, width):
    bits = jax.random.bits(key, (1024 // width,), f"uint{width}")
    assert np.asarray(bits).tobytes().hex() == (
        "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
        "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586"
        "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"
        "29b721769ce64e43d57133b074d839d531ed1f28510afb45ace10a1f4b794d6f"
    )


def test_a_long_stream_counts_on_across_tiles(key):
    count = 5001
    inputs = jnp.zeros((4, count), jnp.uint32).at[0].set(jnp.arange(count, dtype=jnp.uint32))
    expected = block_function(jax.random.key_data(key)[:, None], inputs).T.reshape(-1)[:-3]
    np.testing.assert_array_equal(jax.random.bits(key, expected.shape), expected)


def test_bits_splits_and_folds_share_no_words(key):
    folded = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(8))
    derived = jax.random.key_data(jnp.concatenate([jax.random.split(key, 8), folded]))
    drawn = np.concatenate([jax.random.bits(key, (64,)), derived.ravel()])
    assert len(set(drawn)) == len(drawn)


def test_draws_are_normal_and_the_same_under_jit_and_vmap(key):
    keys = jax.random.split(key, 4)
    draws = jax.jit(jax.vmap(lambda k: jax.random.normal(k, (5000,))))(keys)
    np.testing.assert_allclose(draws[2], jax.random.normal(keys[2], (5000,)), atol=1e-6)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01


def test_keys_from_the_system_differ():
    assert sj.secret_key() != sj.secret_key()


@pytest.mark.parametrize(("seed", "error"), [(7, TypeError), (b"short", ValueError)])
def test_weak_seeds_are_refused(seed, error):
    with pytest.raises(error, match="32 bytes"):
        sj.secret_key(seed)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_ordinary_keys_sample_but_do_not_hide(make):
    assert require_key(make(0)) == jax.random.key(0)
    with pytest.raises(TypeError, match="secret_key"):
        require_secret_key(make(0))


def test_float64_draws_work_in_a_scope_inside_jit(key):
    @jax.jit
    def draw(key):
        with jax.enable_x64(True):
            return jax.random.uniform(key, (3,), jnp.float64).astype(jnp.float32)

    with jax.enable_x64(True):
        expected = np.asarray(jax.random.uniform(key, (3,), jnp.float64))
    np.testing.assert_allclose(draw(key), expected, rtol=1e-6)
