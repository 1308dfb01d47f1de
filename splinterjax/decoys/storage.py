"""Mixtures and training states as safetensors files. `sj.save` adds what servers hold."""

import contextlib
import json
import os
from typing import Any

import jax
import numpy as np

from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.decoys.layouts import layout_of, rebuild
from splinterjax.decoys.optimisers import is_key
from splinterjax.decoys.parameters import Frame, Parameters
from splinterjax.decoys.steps import DecoyState
from splinterjax.stats.mixture import FactoredMixture, Mixture

_MIXTURES = {"mixture": Mixture, "factored mixture": FactoredMixture}
_STATE, _LAYOUT = "decoy state", "optimizer_layout"


def _by_path(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(route, simple=True, separator="."): (
            jax.random.key_data(leaf) if is_key(leaf) else leaf
        )
        for route, leaf in jax.tree.leaves_with_path(tree)
    }


def save(path: str | os.PathLike, value: Mixture | DecoyState) -> None:
    """Write a mixture or a training state, or a batch of either."""
    if isinstance(value, Mixture):
        kind = "factored mixture" if isinstance(value, FactoredMixture) else "mixture"
        write_tensors(path, kind, _by_path(value))
        return
    arrays = _by_path(vars(value) | {"optimizer_state": jax.tree.leaves(value.optimizer_state)})
    # Without a layout the arrays come back as a bare tuple, which the next step rebuilds.
    with contextlib.suppress(LookupError):
        layout = json.dumps(layout_of(value.optimizer_state))
        arrays[_LAYOUT] = np.frombuffer(layout.encode(), np.uint8)
    write_tensors(path, _STATE, arrays)


def restore(
    path: str | os.PathLike, kind: str, tensors: dict[str, np.ndarray]
) -> Mixture | DecoyState:
    """The value that `read_tensors` found in `path`."""
    if kind not in (*_MIXTURES, _STATE):
        raise ValueError(f"{path} holds a {kind}, not a mixture or a training state.")
    if any(jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype for array in tensors.values()):
        raise ValueError(f"{path} holds 64-bit values; turn on jax_enable_x64 to load it.")
    if kind in _MIXTURES:
        return _MIXTURES[kind](**jax.device_put(tensors))
    arrays = jax.device_put({"setbacks": np.zeros_like(tensors["steps"])} | tensors)
    count = sum(name.startswith("optimizer_state.") for name in arrays)
    optimizer_state = tuple(arrays[f"optimizer_state.{index}"] for index in range(count))
    with contextlib.suppress(LookupError):
        optimizer_state = rebuild(json.loads(tensors[_LAYOUT].tobytes()), iter(optimizer_state))
    return DecoyState(
        Frame(*(arrays[f"frame.{name}"] for name in Frame._fields)),
        Parameters(*(arrays[f"parameters.{name}"] for name in Parameters._fields)),
        optimizer_state,
        arrays["steps"],
        arrays["setbacks"],
        arrays.get("seed"),
    )


def load(path: str | os.PathLike) -> Any:
    """What `save` wrote, for a caller that knows which of the two it is."""
    return restore(path, *read_tensors(path))
