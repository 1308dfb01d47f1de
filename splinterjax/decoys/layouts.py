"""The structure of an optimiser's state as JSON, so that a file can hold it without pickle."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import optax
import optax.contrib
from jax import Array

from splinterjax.decoys import parameters
from splinterjax.decoys.optimisers import is_key

_SEQUENCES = {"tuple": tuple, "list": list}


@functools.cache
def _named_tuple(name: str, *fields: str) -> Any:
    """Optax's class of this name, or ours. Any other gets a stand-in, so a file imports nothing."""
    for module in (parameters, optax, optax.schedules, optax.transforms, optax.contrib):
        found = vars(module).get(name)
        if isinstance(found, type) and getattr(found, "_fields", None) == fields:
            return found
    return collections.namedtuple(name, fields)


def layout_of(node: Any) -> Any:
    """Raises `LookupError` for a node that `rebuild` could not make. Leaves are in JAX's order."""
    kind = type(node)
    if node is None:
        return None
    if kind in _SEQUENCES.values():
        return [kind.__name__, [], [layout_of(child) for child in node]]
    if kind is dict and all(isinstance(name, str) for name in node):
        return ["dict", sorted(node), [layout_of(node[name]) for name in sorted(node)]]
    if hasattr(node, "shape") and not is_key(node):
        return "array"
    if not hasattr(node, "_fields"):
        raise LookupError(kind.__name__)
    return [kind.__name__, node._fields, [layout_of(child) for child in node]]


def rebuild(layout: Any, leaves: Iterator[Array]) -> Any:
    """The inverse of `layout_of`."""
    if not isinstance(layout, list):
        return next(leaves) if layout else None
    name, fields, layouts = layout
    children = [rebuild(child, leaves) for child in layouts]
    if name == "dict":
        return dict(zip(fields, children, strict=True))
    if name in _SEQUENCES:
        return _SEQUENCES[name](children)
    return _named_tuple(name, *fields)._make(children)
