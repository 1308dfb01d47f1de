"""Array, pytree and tiling helpers that every other package uses."""
