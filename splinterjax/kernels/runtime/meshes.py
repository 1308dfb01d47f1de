"""Working with arrays that are spread over a mesh of devices, of either kind of axis.

Explicit axes want every reshape to say how its result is split. On automatic ones the compiler
decides, so the scheme's programs run there and the caller's arrays are converted on the way.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from splinterjax.core.checks import is_concrete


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
