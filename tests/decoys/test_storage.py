import dataclasses
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import splinterjax as sj
from splinterjax.core import files
from splinterjax.decoys.optimisers import fresh_state, own_state
from tests.mixtures import mixture

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def saved(rng, tmp_path):
    sj.save(tmp_path / "f", mixture(rng, 3, 2))
    return tmp_path / "f"


def test_a_batch_comes_back_whole(tmp_path):
    batch = jax.vmap(lambda key: sj.random_mixture(key, 2, 3))(jax.random.split(jax.random.key(0)))
    sj.save(str(tmp_path / "batch"), batch)
    chex.assert_trees_all_equal(sj.load(tmp_path / "batch"), batch)


def test_a_mixture_in_bfloat16_comes_back_whole(rng, tmp_path):
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), mixture(rng, 3, 2))
    sj.save(tmp_path / "f", narrow)
    chex.assert_trees_all_equal(sj.load(tmp_path / "f"), narrow, strict=True)


def test_files_of_version_1_open_and_train_on():
    target, state = (sj.load(VERSION_1 / f"{name}.safetensors") for name in ("target", "state"))
    np.testing.assert_array_equal(target.means, [[0, 1], [2, 3]])
    np.testing.assert_array_equal(target.covariances[1], [[2, 1], [1, 2]])
    chex.assert_trees_all_close(state.mixture, sj.load(VERSION_1 / "decoy.safetensors"), atol=1e-5)
    run = sj.fit_decoy(jax.random.key(0), target, state=state)
    assert run.converged
    assert run.steps > state.steps == 3


def test_a_state_with_its_optimisers_layout_opens():
    state = sj.load(VERSION_1 / "state_with_layout.safetensors")
    assert optax.tree.get(state.optimizer_state, "learning_rate") == 0.25
    assert (state.mixture.covariances.shape, state.setbacks) == ((1, 2), 0)
    assert state.seed is not None


def test_a_factored_mixture_keeps_its_factors(tmp_path):
    thin = sj.Mixture.from_factors([0], [[0, 0]], [[[1, 0], [1, 3e-4]]])
    sj.save(tmp_path / "f", thin)
    chex.assert_trees_all_equal(sj.load(tmp_path / "f"), thin)


def state_of(optimizer):
    state = sj.load(VERSION_1 / "state.safetensors")
    return dataclasses.replace(state, optimizer_state=fresh_state(optimizer, state.parameters))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(optax.constant_schedule(0.1)),
        optax.lbfgs(),
        optax.inject_hyperparams(optax.sgd)(0.1),
        optax.apply_if_finite(optax.contrib.dog(), 3),
    ],
)
def test_an_optimisers_state_comes_back_as_its_own(optimizer, tmp_path):
    sj.save(tmp_path / "state", state := state_of(optimizer))
    loaded = sj.load(tmp_path / "state")
    assert jax.tree.structure(loaded) == jax.tree.structure(state)
    chex.assert_trees_all_equal(loaded, state)


@pytest.mark.parametrize("make", [jnp.int32, jax.random.key])
def test_a_state_of_unknown_classes_is_rebuilt_by_its_optimiser(make, tmp_path):
    class Own(NamedTuple):
        value: jax.Array

    optimizer = optax.GradientTransformation(lambda _: Own(make(5)), None)
    sj.save(tmp_path / "state", state_of(optimizer))
    loaded = sj.load(tmp_path / "state")
    rebuilt = own_state(optimizer, loaded.parameters, loaded.optimizer_state)
    assert (type(rebuilt), rebuilt.value) == (Own, make(5))


def test_what_servers_hold_is_saved_for_its_owner_alone(tmp_path):
    path = tmp_path / "held"
    for held in (sj.Database.from_records([[1, 2], [3, 4]]), sj.ItemTable.from_items(["a", "b"])):
        path.touch(0o644)
        sj.save(path, held)
        assert path.stat().st_mode & 0o777 == 0o600
        chex.assert_trees_all_equal(sj.load(path).to_tensors(), held.to_tensors())
    with pytest.raises(TypeError, match="not list"):
        sj.save(path, [1])


def test_a_failed_write_keeps_the_old_file(saved, rng, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("disk full")

    before = saved.read_bytes()
    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(OSError, match="disk full"):
        sj.save(saved, mixture(rng, 3, 2))
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-4], "not a whole"),
        (lambda content: content[:-4] + b"oops", "damaged"),
        (lambda content: safetensors.numpy.save({"x": np.ones(1)}), "not written by"),
    ],
)
def test_bad_files_are_refused(saved, change, message):
    saved.write_bytes(change(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        sj.load(saved)


def test_a_later_version_is_refused(saved, monkeypatch):
    monkeypatch.setattr(files, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="version 1; upgrade"):
        sj.load(saved)


def test_float64_is_never_narrowed(rng, tmp_path):
    with jax.enable_x64(True):
        sj.save(tmp_path / "f", mixture(rng, 3, 2))
        assert sj.load(tmp_path / "f").means.dtype == np.float64
    with pytest.raises(ValueError, match="jax_enable_x64"):
        sj.load(tmp_path / "f")
