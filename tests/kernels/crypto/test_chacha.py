"""The known-answer check. `tests/keys` holds the streams against another implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.kernels.crypto import chacha
from splinterjax.kernels.runtime.devices import Device
from splinterjax.kernels.runtime.references import references_only


@pytest.fixture(autouse=True)
def _nothing_is_checked_yet(monkeypatch):
    monkeypatch.setattr(chacha, "local_devices", lambda _: jax.local_devices())
    chacha._checked_form.cache_clear()
    yield
    chacha._checked_form.cache_clear()


def zeros(keys, counters, nonces):
    return jnp.zeros((16, counters.shape[1]), jnp.uint32)


def test_a_right_kernel_is_checked_once_and_used(monkeypatch):
    calls = []
    monkeypatch.setattr(chacha, "_by_mosaic", lambda *x: calls.append(1) or chacha._by_xla(*x))
    assert [chacha._checked_form(Device.MOSAIC) for _ in range(2)] == [chacha._by_mosaic] * 2
    assert len(calls) == 1


@pytest.mark.parametrize("wrong", [zeros, lambda *x: chacha._by_xla(*x).at[15, -1].add(1)])
def test_a_wrong_mosaic_kernel_gives_way_to_xla(wrong, monkeypatch):
    monkeypatch.setattr(chacha, "_by_mosaic", wrong)
    with pytest.warns(RuntimeWarning, match="ChaCha20"):
        assert chacha._checked_form(Device.MOSAIC) is chacha._by_xla


@pytest.mark.parametrize("only_references", [False, True])
def test_nothing_is_drawn_where_no_form_is_right(only_references, key, monkeypatch):
    monkeypatch.setattr(chacha, "_by_xla", zeros)
    with references_only(only_references), pytest.raises(RuntimeError, match="RFC 8439"):
        jax.random.bits(key, (4099,))


def test_the_check_can_run_in_the_middle_of_any_trace():
    keys = jax.random.split(sj.secret_key(bytes(32)), 2)
    chacha._checked_form.cache_clear()
    with jax.disable_jit(), jax.enable_x64(True):
        drawn = jax.vmap(lambda key: jax.random.bits(key, (4101,), jnp.uint32))(keys)
    assert chacha._checked_form.cache_info().currsize
    np.testing.assert_array_equal(drawn[1], jax.random.bits(keys[1], (4101,)))
