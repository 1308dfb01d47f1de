from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import splinterjax as sj
from splinterjax.core import files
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


def test_files_of_version_1_open_and_train_on():
    target, state = (sj.load(VERSION_1 / f"{name}.safetensors") for name in ("target", "state"))
    np.testing.assert_array_equal(target.means, [[0, 1], [2, 3]])
    np.testing.assert_array_equal(target.covariances[1], [[2, 1], [1, 2]])
    chex.assert_trees_all_close(state.mixture, sj.load(VERSION_1 / "decoy.safetensors"), atol=1e-5)
    assert sj.step_decoy(state, target)[0].steps == 4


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
