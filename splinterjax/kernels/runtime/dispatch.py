"""Choosing a tuned form when a program is lowered, which is when its device is first known.

`lax.platform_dependent` would trace every device's form on every device, and a GPU's unrolled
forms take seconds to trace. So a tuned function is one JAX primitive, whose lowering traces it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from splinterjax.core.pytrees import merge, pick
from splinterjax.kernels.runtime.devices import (
    Device,
    device,
    is_device_known,
    kind_of,
    tracing_for,
)
from splinterjax.kernels.runtime.loops import vary_together
from splinterjax.kernels.runtime.meshes import on_shards
from splinterjax.kernels.runtime.pullbacks import find_moving, jvp_of_moving
from splinterjax.kernels.runtime.references import needs_reference, tuned_form_of

P = ParamSpec("P")
R = TypeVar("R")

# Nested `vmap`s repeat an argument that only one of them maps. This bounds the copies.
_MOST_REPEATED_BYTES = 2**27


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic)


@dataclasses.dataclass(frozen=True)
class _OfArrays:
    """A function with all but its array arguments filled in. Equal ones share their traces."""

    function: Callable[..., Any]
    structure: Any
    is_array: tuple[bool, ...]
    statics: tuple[Any, ...]

    def __call__(self, *arrays: Array) -> Any:
        leaves = merge(self.is_array, arrays, self.statics)
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        return self.function(*args, **kwargs)


@contextlib.contextmanager
def as_written(x64: bool) -> Iterator[None]:
    """Our own rules for types, whatever the caller's. Kernels mix integer types on purpose."""
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):
        yield


@dataclasses.dataclass(frozen=True)
class _Forms:
    """`plain` gives the shapes and the derivatives, and `tuned` is what runs.

    With `joins`, arrays have a leading batch axis, which `tuned` takes and `plain` does not.
    """

    plain: Callable[..., Any]
    tuned: Callable[..., Any]
    joins: bool
    x64: bool

    def call(self, form: Callable[..., Any], kind: Device, *arrays: Array) -> Any:
        with tracing_for(kind), as_written(self.x64), jax.disable_jit(False):
            return _traced_once(form, *arrays)

    def call_plain(self, kind: Device, *arrays: Array) -> list[Array]:
        plain = partial(self.call, self.plain, kind)
        return jax.tree.leaves(each_item(plain, *arrays) if self.joins else plain(*arrays))


@jax.jit(static_argnums=0)
def _traced_once(function: Callable[..., Any], *arrays: Array) -> Any:
    return function(*arrays)


def batch_length(*args: Any) -> int:
    """The length of a tuned form's batch. An argument that all items share has length 1."""
    return max(len(leaf) for leaf in jax.tree.leaves(args) if _is_array(leaf))


def each_item(function: Callable[..., Any], *args: Any) -> Any:
    """`function` of each item of a tuned form's batch. A batch of one needs no `vmap`."""
    items = jax.tree.map(lambda leaf: leaf[0] if len(leaf) == 1 else leaf, args)
    if batch_length(args) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*items))
    return jax.vmap(function, jax.tree.map(lambda x: None if len(x) == 1 else 0, args))(*items)


_tuned_p = jax.extend.core.Primitive("splinterjax_tuned")
_tuned_p.multiple_results = True


@jax.jit(static_argnums=0)
def _bind(forms: _Forms, *arrays: Array) -> list[Array]:
    return _tuned_p.bind(*arrays, forms=forms)


@_tuned_p.def_impl
def _run(*arrays: Array, forms: _Forms) -> list[Array]:
    # To find a NaN's source, JAX would run `_bind` without `jit`, and so come back here for ever.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _bind(forms, *arrays)


@_tuned_p.def_effectful_abstract_eval
def _result_types(*types: Any, forms: _Forms) -> tuple[Any, Any]:
    def alike(*arrays: Array) -> list[Array]:
        if not forms.joins:
            return forms.call_plain(device(), *arrays)
        first = forms.call_plain(device(), *(array[:1] for array in arrays))
        return [jnp.broadcast_to(x, (batch_length(arrays), *x.shape[1:])) for x in first]

    with jax.enable_x64(forms.x64):
        traced = jax.make_jaxpr(alike)(*types)
    return traced.out_avals, traced.effects


def _meshes(context: Any) -> list[Any]:
    return [jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in context.avals_in)]


def _device_count(context: Any) -> int:
    """How many devices the compiler splits this part of the program among."""
    return getattr(context.module_context.axis_context, "num_devices", 1)


def _lowered_for(platform: str, context: Any) -> Device:
    backend = context.module_context.backend
    # XLA cannot split a Mosaic kernel among devices, so only `shard_map` may hold one on a mesh.
    is_split = any(mesh.auto_axes or mesh.explicit_axes for mesh in _meshes(context))
    is_known = backend is not None and not is_split and _device_count(context) == 1
    return kind_of(platform, backend.devices() if is_known else [])


def _late_mesh(context: Any) -> Any:
    """A mesh for devices that only `jit`'s `in_shardings` name, which tracing does not see."""
    if _device_count(context) == 1 or not all(mesh.empty for mesh in _meshes(context)):
        return None
    automatic = (jax.sharding.AxisType.Auto,)
    return jax.sharding.AbstractMesh((_device_count(context),), ("devices",), automatic)


def _lower(platform: str, context: Any, *values: Any, forms: _Forms) -> Any:
    kind, mesh = _lowered_for(platform, context), _late_mesh(context)

    def tuned(*arrays: Array) -> list[Array]:
        if mesh is None:
            return jax.tree.leaves(forms.call(forms.tuned, kind, *arrays))
        with jax.sharding.use_abstract_mesh(mesh):
            own = [forms.joins and len(array) > 1 for array in arrays]

            def bind(items: list[Array], shared: list[Array]) -> list[Array]:
                return _tuned_p.bind(*merge(own, items, shared), forms=forms)

            return on_shards(bind, pick(own, arrays), pick(own, arrays, False))

    with jax.enable_x64(forms.x64):
        return mlir.lower_fun(tuned)(context, *values)


def either(on_cpu: Callable[..., R], elsewhere: Callable[..., R], *args: Any) -> R:
    """One of two functions, by device. Unless that is known, both are traced now.

    It suits short functions, and derivatives, which JAX must see in order to transpose them.
    """
    if not is_device_known():
        return lax.platform_dependent(*args, cpu=on_cpu, default=elsewhere)
    return (on_cpu if device() is Device.CPU else elsewhere)(*args)


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], forms: _Forms) -> Any:
    moving, changes = find_moving(tangents)

    def on(kind: Device, primals: Sequence[Array], changes: list[Array]) -> Any:
        with tracing_for(kind):
            return jvp_of_moving(partial(forms.call_plain, kind), primals, moving, changes)

    return either(partial(on, Device.CPU), partial(on, Device.GPU), list(primals), changes)


def _join(forms: _Forms, mapped: list[bool], outer: list[Array], fixed: list[Array]) -> list[Array]:
    """The results for a `vmap` axis that is merged with the batch axis behind it."""
    count = len(outer[0])
    inner = max([x.shape[1] for x in outer] + [len(x) for x in fixed])
    repeated = [x[0] for x in outer if x.shape[1] < inner] + [x for x in fixed if len(x) > 1]
    most = _MOST_REPEATED_BYTES // max(sum(inner * x[0].nbytes for x in repeated), 1)
    if repeated and count > max(most, 1):
        return lax.map(lambda x: _bind(forms, *merge(mapped, x, fixed)), outer, batch_size=most)

    def merged(array: Array) -> Array:
        rest = array.shape[2:]
        return jnp.broadcast_to(array, (count, inner, *rest)).reshape(count * inner, *rest)

    fixed = [x if len(x) == 1 else merged(x[None]) for x in fixed]
    results = _tuned_p.bind(*merge(mapped, [merged(x) for x in outer], fixed), forms=forms)
    return [x.reshape(count, inner, *x.shape[1:]) for x in results]


def _map(forms: _Forms, mapped: list[bool], outer: list[Array], fixed: list[Array]) -> list[Array]:
    """The results for a `vmap` axis of forms that take no batch."""
    axes = tuple(0 if is_mapped else None for is_mapped in mapped)
    plain, tuned = (jax.vmap(partial(_traced_once, f), axes) for f in (forms.plain, forms.tuned))

    def bind(outer: list[Array], fixed: list[Array]) -> list[Array]:
        both = _Forms(plain, tuned, False, forms.x64)
        return _tuned_p.bind(*merge(mapped, outer, fixed), forms=both)

    # The forms may take the batch in turn, which an explicitly sharded axis does not allow.
    is_explicit = any(jax.typeof(x).sharding.spec[0] for x in outer)
    return on_shards(bind, outer, fixed) if is_explicit else bind(outer, fixed)


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], forms: _Forms) -> Any:
    mapped = [axis is not None for axis in axes]
    outer = [jnp.moveaxis(x, a, 0) for x, a in zip(arrays, axes, strict=True) if a is not None]
    with jax.enable_x64(forms.x64):
        if needs_reference(arrays) or not len(outer[0]):
            results = jax.vmap(partial(forms.call_plain, device()), tuple(axes))(*arrays)
        elif forms.joins:
            results = on_shards(partial(_join, forms, mapped), outer, pick(mapped, arrays, False))
        else:
            results = _map(forms, mapped, outer, pick(mapped, arrays, False))
    return results, [0] * len(results)


ad.primitive_jvps[_tuned_p] = _differentiate
batching.primitive_batchers[_tuned_p] = _batch
mlir.register_lowering(_tuned_p, partial(_lower, "other"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(_tuned_p, partial(_lower, _platform), platform=_platform)


def _dispatch(plain: Callable[..., R], tuned: Callable[..., Any], joins: bool, given: Any) -> R:
    leaves, structure = jax.tree.flatten(given)
    is_array = tuple(map(_is_array, leaves))
    filled = structure, is_array, tuple(pick(is_array, leaves, False))
    x64 = jax.config.values["jax_enable_x64"]
    forms = _Forms(_OfArrays(plain, *filled), _OfArrays(tuned, *filled), joins, x64)
    arrays = [jnp.asarray(leaf) for leaf in pick(is_array, leaves)]
    if joins:  # or under `shard_map`, a gradient within a form would be summed over devices
        arrays = vary_together(arrays)
    like = jax.eval_shape(partial(forms.call, forms.plain, device()), *arrays)
    results = _tuned_p.bind(*(array[None] if joins else array for array in arrays), forms=forms)
    return jax.tree.unflatten(jax.tree.structure(like), [x[0] if joins else x for x in results])


def per_device(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, within which `device()` is the device that the program is lowered for.

    It is traced for the default device, and again only if lowered for another. It must close over
    no traced value, and its results' shapes must not depend on the device. Leaves of its
    arguments that are not arrays are static.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_device_known() or needs_reference(args, kwargs):
            return function(*args, **kwargs)
        return _dispatch(function, function, False, (args, kwargs))

    return call


def kernel(plain: Callable[P, R]) -> Callable[[Callable[..., Any]], Callable[P, R]]:
    """Make the decorated function the tuned form of `plain`, which gives shapes and derivatives.

    The tuned form is traced only when the program is lowered, so it alone may launch Mosaic
    kernels. Its arrays and results have one more leading axis, into which every `vmap` is merged.
    Each device gets its own part of a sharded batch. Arguments are as for `per_device`.
    """

    def decorate(tuned: Callable[..., Any]) -> Callable[P, R]:
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return _dispatch(plain, tuned, True, (args, kwargs))

        return functools.wraps(tuned)(tuned_form_of(plain)(call))

    return decorate
