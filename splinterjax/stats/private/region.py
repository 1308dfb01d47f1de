"""The public region that the rows are clipped to: a box, or a ball about the origin."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import as_real
from splinterjax.core.checks import is_concrete, raise_if
from splinterjax.core.pytrees import pytree, static

_FARTHEST = 1e15  # radii; the squares of such a row still fit float32
_FEWEST_VALUES = 256  # that the float type must have within a column's range


@pytree
class Region:
    """The box from `lower` to `upper`, or the ball that just fits in it."""

    lower: Any
    upper: Any
    is_ball: bool = static()

    @property
    def centre(self) -> Array:
        """The middle of the region."""
        return self.lower / 2 + self.upper / 2

    @property
    def radii(self) -> Array:
        """Half of each column's range."""
        return self.upper / 2 - self.lower / 2

    def clipped(self, columns: Float[Array, "dim n"]) -> Float[Array, "dim n"]:
        """The point of the region that is nearest to each one given."""
        if not self.is_ball:
            return columns.clip(self.lower[:, None], self.upper[:, None])
        radii = self.upper[:, None]
        scaled = (columns * (1 / radii)).clip(-_FARTHEST, _FARTHEST)
        return radii * scaled * lax.rsqrt(jnp.sum(scaled**2, axis=0, keepdims=True).clip(1))


def region_from(bounds: Any, norm: Any, dim: int, dtype: Any) -> Region:
    """Check the user's `bounds` or `norm`. Under `jit`, bad ones give NaN."""
    if (bounds is None) == (norm is None):
        raise TypeError(
            "Give either `bounds=(lower, upper)` or `norm=`, from what is known of the columns "
            "without looking at the rows."
        )
    if bounds is None:
        if (radius := as_real(norm, "norm")).ndim:
            raise ValueError(f"`norm` must be one number, not have shape {radius.shape}.")
        sides = [-1.0 * radius, radius]
        message = "`norm` must be finite and above zero."
    else:
        is_pair = hasattr(bounds, "__len__") and len(bounds) == 2
        sides = [as_real(side, "bounds") for side in bounds] if is_pair else []
        if not sides or any(side.shape not in ((), (dim,)) for side in sides):
            raise ValueError(f"`bounds` must be (lower, upper), each one number or {dim} of them.")
        message = "`bounds` must be finite, with lower below upper, and are not for column {index}."
    # Numbers stay on the host, where they have all their digits and compile nothing.
    xp, wide = (np, float) if is_concrete(sides) else (jnp, dtype)
    lower, upper = (xp.full(dim, side, wide) for side in sides)
    given = Region(lower, upper, bounds is None)
    with np.errstate(invalid="ignore"):
        centre, radii = given.centre, given.radii
    bad = ~((radii > 0) & (radii < np.inf))
    raise_if(bad, message)
    limits = jnp.finfo(dtype)
    least = _FEWEST_VALUES * float(limits.eps) * abs(centre) + float(limits.tiny**0.5 / limits.eps)
    bad = bad | (radii < least) | (radii > float(limits.max) ** 0.5 / _FEWEST_VALUES)
    raise_if(
        bad,
        f"A {dtype} mixture cannot hold the range of column {{index}}. Subtract a public offset "
        "from it, change its units, or use float64.",
    )
    return jax.tree.map(lambda side: xp.where(bad, np.nan, side).astype(dtype), given)
