"""An error in place of a gradient that would silently be zero."""

from typing import Any

import jax

from splinterjax.core.checks import is_concrete


def refuse_gradient(tree: Any, message: str) -> Any:
    """`tree` itself. Differentiating it raises, where rounding would give a silent zero."""
    if is_concrete(tree):
        return tree

    def rule(*_: Any) -> Any:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda leaf: leaf)
    identity.defjvp(rule)
    return jax.tree.map(lambda leaf: leaf if is_concrete(leaf) else identity(leaf), tree)
