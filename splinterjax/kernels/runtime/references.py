"""When an operation runs as its plain formula, with none of its tuned forms."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")

# Unlike a plain variable, this is part of the key of `jax.jit`'s caches.
_references_only = jax.make_user_context(False)


@contextlib.contextmanager
def references_only(enabled: bool = True) -> Iterator[None]:
    """Within this block, every kernel runs as its plain formula in ordinary JAX operations.

    Use it to rule the tuned kernels out of a fault, or to let `checkify` and `jax_debug_nans` see
    every step. Results differ only by rounding. It is slower, and it holds whole tables in memory
    where the kernels take a tile at a time. It applies to the thread that enters it.

    Args:
        enabled: False turns the tuned kernels back on inside an outer block.

    >>> with sj.references_only():
    ...     print(f"{sj.logdet([[2.0, 1.0], [1.0, 2.0]]):.4f}")
    1.0986
    """
    with _references_only(bool(enabled)):
        yield


def needs_reference(*trees: Any) -> bool:
    """Whether the user asks for references, or `jax.export` has left a size here unknown."""
    sizes = (n for leaf in jax.tree.leaves(trees) for n in getattr(leaf, "shape", ()))
    return _references_only.value or any(map(jax.export.is_symbolic_dim, sizes))


def tuned_form_of(plain: Callable[P, R]) -> Callable[[Callable[..., Any]], Callable[P, R]]:
    """Run the decorated function in the place of `plain`, unless that `needs_reference`."""

    def decorate(tuned: Callable[..., Any]) -> Callable[P, R]:
        @functools.wraps(tuned)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return (plain if needs_reference(args, kwargs) else tuned)(*args, **kwargs)

        return call

    return decorate
