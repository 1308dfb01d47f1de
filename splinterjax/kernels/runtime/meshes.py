"""Working with arrays that are spread over a mesh of devices, of either kind of axis.

Explicit axes want every reshape to say how its result is split. On automatic ones the compiler
decides, so the scheme's programs run there and the caller's arrays are converted on the way.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from splinterjax.core.checks import is_concrete
from splinterjax.core.pytrees import batch_size


def splitting_mesh(array: Any) -> Mesh | None:
    """The mesh that `array` is split across, or None if it is whole or traced."""
    if not (isinstance(array, Array) and is_concrete(array)) or array.is_fully_replicated:
        return None
    return array.sharding.mesh  # type: ignore[attr-defined]


def automatic(mesh: Mesh) -> Mesh:
    """The same devices, on automatic axes."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def move_to(mesh: Mesh, tree: Any) -> Any:
    """Relabel arrays with another mesh of the same devices. One on a single device is copied."""

    def move(leaf: Array) -> Array:
        spec = getattr(leaf.sharding, "spec", PartitionSpec())
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(move, tree)


def jit_on_any_mesh(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, which under explicit axes runs on automatic ones and replicates the results."""

    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments)]
        explicit = [m for m in (jax.sharding.get_abstract_mesh(), *meshes) if m.explicit_axes]
        bound = functools.partial(function, **static)
        if not explicit:
            return bound(*arguments)
        with jax.sharding.use_abstract_mesh(explicit[0]):
            return jax.sharding.auto_axes(bound, out_sharding=PartitionSpec())(*arguments)

    return jax.jit(call, **options)


def over_batch(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """`jax.vmap` over each of the first `axes` axes. The results are sharded as the batch is."""
    for _ in range(axes):
        function = jax.vmap(function)

    def call(*arguments: Any) -> Any:
        shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(arguments)]
        if not (explicit := [each for each in shardings if any(each.spec)]):
            return function(*arguments)
        # On automatic axes the compiler decides how each step is split.
        with jax.sharding.use_abstract_mesh(explicit[0].mesh):
            batch = PartitionSpec(*max((each.spec[:axes] for each in explicit), key=any))
            return jax.sharding.auto_axes(function, out_sharding=batch)(*arguments)

    return call


def spread_rows(mesh: Mesh, tree: Any, rows: int) -> Any:
    """Each array padded with zeros to `rows` rows, of which every device gets an equal share."""

    def pad(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, rows - len(leaf))] + [(0, 0)] * (leaf.ndim - 1))

    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.jit(lambda tree: jax.tree.map(pad, tree), out_shardings=sharding)(tree)


def _batch_axes(items: Any) -> tuple[Any, tuple[str, ...]]:
    """The mesh of `items`, and those of its axes that may split their leading axis."""
    for leaf in jax.tree.leaves(items):
        sharding = jax.typeof(leaf).sharding
        mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
        named = sharding.spec[0] or ()
        # Types name explicit axes. Automatic ones are the compiler's, so any of them will do.
        axes = (named if isinstance(named, tuple) else (named,)) or mesh.auto_axes
        if axes and batch_size(items) % math.prod(mesh.shape[axis] for axis in axes) == 0:
            return mesh, axes
    return None, ()


def on_shards(function: Callable[[Any, Any], Any], items: Any, shared: Any = ()) -> Any:
    """`function(items, shared)` on every device, joining the results along their leading axis.

    A loop over a sharded axis would otherwise gather all of it on every device.
    """
    mesh, axes = _batch_axes(items)
    if not axes:
        return function(items, shared)
    split = PartitionSpec(axes)
    if set(axes) <= set(mesh.explicit_axes):
        items = jax.sharding.reshard(items, NamedSharding(mesh, split))
    specs: dict[str, Any] = {"in_specs": (split, PartitionSpec()), "out_specs": split}
    return jax.shard_map(function, mesh=mesh, check_vma=False, **specs)(items, shared)


def sum_on_shards(function: Callable[[Any, Any], Any], items: Any, shared: Any = ()) -> Any:
    """The sum over the devices of `function(items, shared)`, each on its own part of `items`."""

    def stacked(items: Any, shared: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[None], function(items, shared))

    return jax.tree.map(lambda leaf: leaf.sum(axis=0), on_shards(stacked, items, shared))


def _whole(array: Array) -> NamedSharding | None:
    """Replication, where types must name it. On automatic axes the compiler sees to it."""
    mesh = jax.typeof(array).sharding.mesh
    return NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None


def replicated(array: Array) -> Array:
    """All of `array` on every device. Left split, its cumulative sum would take quadratic time."""
    if whole := _whole(array):
        return jax.sharding.reshard(array, whole)
    if (mesh := jax.typeof(array).sharding.mesh).auto_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.lax.with_sharding_constraint(array, PartitionSpec())
    return array


def take_rows(array: Array, indices: Any) -> Array:
    """`array[indices]` on every device, without gathering the rest of a sharded array."""
    return array.at[indices].get(out_sharding=_whole(array))
