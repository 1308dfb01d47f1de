"""Frozen dataclasses that JAX can trace."""

import dataclasses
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
    return jax.tree_util.register_dataclass(frozen)


def select(condition: jax.Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees of one structure, on a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
