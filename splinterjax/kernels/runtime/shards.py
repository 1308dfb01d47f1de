"""Running a function on each device's own part of a batch."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from splinterjax.core.pytrees import batch_size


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
        items = jax.sharding.reshard(items, jax.NamedSharding(mesh, split))
    specs: dict[str, Any] = {"in_specs": (split, PartitionSpec()), "out_specs": split}
    return jax.shard_map(function, mesh=mesh, check_vma=False, **specs)(items, shared)


def sum_on_shards(function: Callable[[Any, Any], Any], items: Any, shared: Any = ()) -> Any:
    """The sum over the devices of `function(items, shared)`, each on its own part of `items`."""

    def stacked(items: Any, shared: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[None], function(items, shared))

    return jax.tree.map(lambda leaf: leaf.sum(axis=0), on_shards(stacked, items, shared))


def _whole(array: jax.Array) -> jax.NamedSharding | None:
    """Replication, where types must name it. On automatic axes the compiler sees to it."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None


def replicated(array: jax.Array) -> jax.Array:
    """All of `array` on every device. Left split, its cumulative sum would take quadratic time."""
    if whole := _whole(array):
        return jax.sharding.reshard(array, whole)
    if (mesh := jax.typeof(array).sharding.mesh).auto_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.lax.with_sharding_constraint(array, PartitionSpec())
    return array


def take_rows(array: jax.Array, indices: Any) -> jax.Array:
    """`array[indices]` on every device, without gathering the rest of a sharded array."""
    return array.at[indices].get(out_sharding=_whole(array))
