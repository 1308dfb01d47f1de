"""A type checker for jaxtyping that checks shape annotations and leaves the rest to mypy."""

import functools
import inspect
import sys

import jax
import jaxtyping
import numpy as np


def _check(value, annotation, name):
    is_shaped = isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)
    if is_shaped and isinstance(value, jax.Array | np.ndarray):
        # NumPy arrays may stand in for JAX's.
        wanted = annotation.dtype[type(value), annotation.dim_str]
        assert isinstance(value, wanted), f"{name} is {value.dtype}{value.shape}, not {annotation}"


def checked(function):
    # A pytree's constructor also gets batches and placeholders.
    if function.__name__ == "__init__":
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            _check(value, signature.parameters[name].annotation, name)
        result = function(*args, **kwargs)
        _check(result, signature.return_annotation, "the result")
        return result

    return call


def check_on_import(*packages):
    """Have every test also check the annotations of the functions that it reaches."""
    names = [f"splinterjax.{package}" for package in packages]
    assert not set(names) & set(sys.modules)
    jaxtyping.install_import_hook(names, f"{__name__}.checked")
