import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.kernels.crypto.hashing import nh
from splinterjax.keys import bind_key


def fingerprint(key):
    return np.asarray(jax.random.key_data(key)).tobytes()


def test_one_level_is_nh_in_exact_integers(rng):
    pads, words = (rng.integers(2**32, size=shape, dtype=np.uint32) for shape in [(8, 5), 5])
    expected = [
        sum(
            (int(w) + int(p)) % 2**16 * (((int(w) >> 16) + (int(p) >> 16)) % 2**16)
            for w, p in zip(words, row, strict=True)
        )
        % 2**32
        for row in pads
    ]
    assert nh(jnp.asarray(pads), jnp.asarray(words)).tolist() == expected


@pytest.mark.parametrize("size", [3, 40_001])
def test_any_flipped_bit_changes_the_key(key, rng, size):
    data = np.tile(rng.integers(2**32, size=size, dtype=np.uint32), (33, 1))
    for bit in range(32):
        data[bit, -1 if bit % 2 else rng.integers(size)] ^= np.uint32(1 << bit)
    keys = jax.vmap(lambda row: bind_key(key, "test", row))(data)
    assert len({fingerprint(bound) for bound in keys}) == 33


def test_label_layout_sign_and_key_are_all_bound(key):
    x = jnp.arange(12, dtype=jnp.int32)
    keys = [
        key,
        bind_key(key, "a"),
        bind_key(key, "a", x),
        bind_key(key, "b", x),
        bind_key(key, "a", -x),
        bind_key(key, "a", x.reshape(3, 4)),
        bind_key(key, "a", x.astype(jnp.uint32)),
        bind_key(sj.secret_key(bytes(range(32))), "a", x),
    ]
    assert len({fingerprint(bound) for bound in keys}) == len(keys)
    assert jax.jit(lambda x: bind_key(key, "a", x))(x) == keys[2]
