"""Saving mixtures and training states as safetensors files."""

import os
from typing import Any

import jax

from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.decoys.parameters import Frame, Parameters
from splinterjax.decoys.training import DecoyState
from splinterjax.stats.mixture import Mixture


def save(path: str | os.PathLike, value: Mixture | DecoyState) -> None:
    """Write a mixture or a training state, or a batch of either, atomically.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "target.safetensors")
    ...     sj.save(path, sj.random_mixture(jax.random.key(0), dim=3, components=4))
    ...     sj.load(path).means.shape
    (4, 3)
    """
    if not isinstance(value, Mixture | DecoyState):
        raise TypeError(
            f"`value` must be a Mixture or a DecoyState, not {type(value).__name__}. "
            "From a run or a fit, save its `.mixture` or `.state`."
        )
    arrays = {
        jax.tree_util.keystr(route, simple=True, separator="."): leaf
        for route, leaf in jax.tree.leaves_with_path(value)
    }
    write_tensors(path, "mixture" if isinstance(value, Mixture) else "decoy state", arrays)


def load(path: str | os.PathLike) -> Any:
    """What `save` wrote. A file of float64 needs `jax_enable_x64`, so that no digit is lost."""
    kind, tensors = read_tensors(path)
    if any(jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype for array in tensors.values()):
        raise ValueError(f"{path} holds 64-bit values; turn on jax_enable_x64 to load it.")
    arrays = jax.device_put(tensors)
    if kind == "mixture":
        return Mixture(**arrays)
    if kind != "decoy state":
        raise ValueError(f"{path} holds a {kind}, not a mixture or a training state.")
    count = sum(name.startswith("optimizer_state.") for name in arrays)
    return DecoyState(
        Frame(*(arrays[f"frame.{name}"] for name in Frame._fields)),
        Parameters(*(arrays[f"parameters.{name}"] for name in Parameters._fields)),
        tuple(arrays[f"optimizer_state.{index}"] for index in range(count)),
        arrays["steps"],
    )
