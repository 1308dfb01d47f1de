"""Frozen dataclasses that JAX can trace, and helpers for their leaves."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Mark a field as hashable metadata rather than an array leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree. An inherited `repr` is kept."""
    has_repr = cls.__repr__ is not object.__repr__
    frozen = dataclasses.dataclass(frozen=True, eq=False, repr=not has_repr)(cls)
    return jax.export.register_pytree_node_serialization(
        jax.tree_util.register_dataclass(frozen),
        serialized_name=f"splinterjax.{cls.__module__.split('.')[1]}.{cls.__qualname__}",
        serialize_auxdata=lambda statics: json.dumps(statics).encode(),
        deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
    )


def select(condition: jax.Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees of one structure, on a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def batch_size(tree: Any) -> int:
    """The length of the leading axis that a pytree's leaves share."""
    return jax.tree.leaves(tree)[0].shape[0]


def pick(chosen: Sequence[bool], leaves: Sequence[T], wanted: bool = True) -> list[T]:
    """The leaves that are chosen, or with `wanted=False` the others."""
    return [leaf for leaf, is_chosen in zip(leaves, chosen, strict=True) if is_chosen == wanted]


def merge(chosen: Sequence[bool], picked: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """The list that `pick` divided."""
    sources = iter(others), iter(picked)
    return [next(sources[is_chosen]) for is_chosen in chosen]
