"""Errors for bad options, and for bad values whenever those are concrete."""

import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_concrete(*trees: Any) -> bool:
    """Whether every leaf has a value now, rather than being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def raise_if(bad: jax.Array | np.ndarray | np.bool_, message: str) -> None:
    """Raise `ValueError` if `bad` is concrete and true anywhere.

    `{index}` in the message becomes the first such position. Under a trace nothing is raised,
    so the caller must also turn its result into NaN or `converged=False`.
    """
    if not is_concrete(bad):
        return
    if isinstance(bad, jax.Array) and not bad.is_fully_addressable:
        bad = bad.any()
    flags = np.asarray(bad)
    if flags.any():
        index = [int(axis) for axis in np.unravel_index(flags.argmax(), flags.shape)]
        raise ValueError(message.replace("{index}", str(index[0] if len(index) == 1 else index)))


def bad_rows(rows: jax.Array | np.ndarray) -> Any:
    """Which rows hold NaN or infinity. Host data is read on the host."""
    return ~np.isfinite(rows).all(axis=-1) if isinstance(rows, np.ndarray) else _bad_rows(rows)


@jax.jit
def _bad_rows(rows: jax.Array) -> jax.Array:
    return ~jnp.isfinite(rows).all(axis=-1)


def require_finite_rows(rows: jax.Array | np.ndarray, name: str) -> None:
    """Name the first concrete row that holds NaN or infinity."""
    raise_if(bad_rows(rows), f"Row {{index}} of `{name}` holds NaN or infinity.")


def require_count(value: Any, name: str, minimum: int = 1) -> int:
    """Check an option that sets a shape or a loop length."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(
            f"`{name}` must be a Python integer (static under jit), not {type(value).__name__}."
        ) from None
    if count < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, not {count}.")
    return count


def require_choice(value: Any, name: str, choices: Collection[str]) -> None:
    """Check an option that names one of several forms."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def require_known_shape(array: Any, name: str) -> None:
    """Refuse a size that `jax.export` has left symbolic, where the method depends on it."""
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise TypeError(
            f"`{name}` has the symbolic shape {array.shape}, but this function must know its sizes "
            "when it is traced. Export it once for each size."
        )


def refuse_gradient(tree: Any, message: str) -> Any:
    """`tree` itself. Differentiating it raises, where rounding would give a silent zero."""
    if is_concrete(tree):
        return tree

    def rule(*_: Any) -> Any:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda leaf: leaf)
    identity.defjvp(rule)
    return jax.tree.map(lambda leaf: leaf if is_concrete(leaf) else identity(leaf), tree)
