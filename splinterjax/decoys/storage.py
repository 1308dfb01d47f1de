"""Mixtures, training states and runs as safetensors files. `sj.save` adds the other kinds."""

import collections
import contextlib
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import jax
import msgspec
import numpy as np
import optax
import optax.contrib
from jax import Array

from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.decoys import parameters
from splinterjax.decoys.optimisers import is_key
from splinterjax.decoys.parameters import Frame, Parameters
from splinterjax.decoys.results import DecoyRun, History
from splinterjax.decoys.schema import Schema, Target
from splinterjax.decoys.steps import DecoyState
from splinterjax.stats.mixture import FactoredMixture, Mixture

Tensors = dict[str, np.ndarray]

_MIXTURES = {"mixture": Mixture, "factored mixture": FactoredMixture}
_TARGET, _STATE, _RUN = "target", "decoy state", "decoy run"
_LAYOUT = "optimizer_layout"
_SEQUENCES = {"tuple": tuple, "list": list}


@functools.cache
def _named_tuple(name: str, *fields: str) -> Any:
    """Optax's class of this name, or ours. Any other gets a stand-in, so a file imports nothing."""
    for module in (parameters, optax, optax.schedules, optax.transforms, optax.contrib):
        found = vars(module).get(name)
        if isinstance(found, type) and getattr(found, "_fields", None) == fields:
            return found
    return collections.namedtuple(name, fields)


def _layout_of(node: Any) -> Any:
    """The structure of an optimiser's state as JSON, so that a file holds it without pickle.

    Leaves are in JAX's order. It raises `LookupError` for a node that `_rebuild` could not make.
    """
    kind = type(node)
    if node is None:
        return None
    if kind in _SEQUENCES.values():
        return [kind.__name__, [], [_layout_of(child) for child in node]]
    if kind is dict and all(isinstance(name, str) for name in node):
        return ["dict", sorted(node), [_layout_of(node[name]) for name in sorted(node)]]
    if hasattr(node, "shape") and not is_key(node):
        return "array"
    if not hasattr(node, "_fields"):
        raise LookupError(kind.__name__)
    return [kind.__name__, node._fields, [_layout_of(child) for child in node]]


def _rebuild(layout: Any, leaves: Iterator[Array]) -> Any:
    """The inverse of `_layout_of`."""
    if not isinstance(layout, list):
        return next(leaves) if layout else None
    name, fields, layouts = layout
    children = [_rebuild(child, leaves) for child in layouts]
    if name == "dict":
        return dict(zip(fields, children, strict=True))
    if name in _SEQUENCES:
        return _SEQUENCES[name](children)
    return _named_tuple(name, *fields)._make(children)


def _by_path(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(route, simple=True, separator="."): (
            jax.random.key_data(leaf) if is_key(leaf) else leaf
        )
        for route, leaf in jax.tree.leaves_with_path(tree)
    }


def _as_json(value: Any) -> np.ndarray:
    return np.frombuffer(msgspec.json.encode(value), np.uint8)


def _state_tensors(state: Any) -> dict[str, Any]:
    if not isinstance(state, DecoyState):
        raise TypeError("A run of the modified EM cannot be saved whole. Save its `.mixture`.")
    leaves = jax.tree.leaves(state.optimizer_state)
    arrays = _by_path(vars(state) | {"optimizer_state": leaves, "is_cold": np.bool_(state.is_cold)})
    # Without a layout the arrays come back as a bare tuple, which the next step rebuilds.
    with contextlib.suppress(LookupError):
        arrays[_LAYOUT] = _as_json(_layout_of(state.optimizer_state))
    return arrays


def to_tensors(value: Mixture | DecoyState | DecoyRun) -> tuple[str, dict[str, Any]]:
    """The kind of a value, or of a batch of them, and its named arrays."""
    if isinstance(value, Target):
        return _TARGET, _by_path(value) | {"schema": _as_json(value.schema)}
    if isinstance(value, Mixture):
        kind = "factored mixture" if isinstance(value, FactoredMixture) else "mixture"
        return kind, _by_path(value)
    if isinstance(value, DecoyRun):
        length = {"max_steps": np.int32(value.history.max_steps)}
        return _RUN, _state_tensors(value.state) | _by_path(value._replace(state=None)) | length
    return _STATE, _state_tensors(value)


def _restore_state(tensors: Tensors, arrays: dict[str, Array]) -> DecoyState:
    count = sum(name.startswith("optimizer_state.") for name in arrays)
    optimizer_state = tuple(arrays[f"optimizer_state.{index}"] for index in range(count))
    if _LAYOUT in tensors:
        optimizer_state = _rebuild(json.loads(tensors[_LAYOUT].tobytes()), iter(optimizer_state))
    return DecoyState(
        Frame(*(arrays[f"frame.{name}"] for name in Frame._fields)),
        Parameters(*(arrays[f"parameters.{name}"] for name in Parameters._fields)),
        optimizer_state,
        arrays["steps"],
        arrays.get("setbacks", jax.device_put(np.zeros_like(tensors["steps"]))),
        arrays.get("seed"),
        bool(tensors.get("is_cold", False)),
    )


def restore(path: str | os.PathLike, kind: str, tensors: Tensors) -> Any:
    """The inverse of `to_tensors`, for what was found in `path`."""
    if kind not in (*_MIXTURES, _TARGET, _STATE, _RUN):
        raise ValueError(f"{path} holds a {kind}, not a mixture, a training state or a run.")
    if any(jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype for array in tensors.values()):
        raise ValueError(f"{path} holds 64-bit values; turn on jax_enable_x64 to load it.")
    arrays = jax.device_put(tensors)
    if kind in _MIXTURES:
        return _MIXTURES[kind](**arrays)
    if kind == _TARGET:
        schema = msgspec.json.decode(tensors["schema"].tobytes(), type=Schema)
        return Target(**arrays | {"schema": schema})
    state = _restore_state(tensors, arrays)
    if kind == _STATE:
        return state
    slots = arrays["history.objective_slots"], arrays["history.tv_slots"]
    return DecoyRun(
        Mixture(*(arrays[f"mixture.{name}"] for name in ("weights", "means", "covariances"))),
        state=state,
        history=History(*slots, int(tensors["max_steps"])),
        **{name: arrays[name] for name in ("tv_bound", "converged", "steps", "stop")},
    )


def save(path: str | os.PathLike, value: Mixture | DecoyState | DecoyRun) -> None:
    """Write a mixture, a training state or a run, or a batch of them."""
    write_tensors(path, *to_tensors(value))


def load(path: str | os.PathLike) -> Any:
    """What `save` wrote, for a caller that knows its kind."""
    return restore(path, *read_tensors(path))
