"""The public region that the rows are clipped to: a box, or a ball about the origin."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.core.arrays import as_real
from splinterjax.core.checks import raise_if
from splinterjax.core.pytrees import pytree, static

_FARTHEST = 1e15  # radii; the squares of such a row still fit float32
_FEWEST_VALUES = 256  # that the float type must have within a column's range


@pytree
class Region:
    """The points `centre + radii * u`, for u in the cube [−1, 1]^dim or in the unit ball."""

    centre: Any
    radii: Any
    is_ball: bool = static()

    def clipped(self, rows: Any) -> Any:
        """The nearest u to each row. Host data stays on the host, with all its digits."""
        with np.errstate(over="ignore"):
            scaled = (rows - self.centre[None]) / self.radii[None]
        if not self.is_ball:
            return scaled.clip(-1, 1)
        scaled = scaled.clip(-_FARTHEST, _FARTHEST)
        return scaled / (scaled**2).sum(axis=1, keepdims=True).clip(1) ** 0.5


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
        centre: Any = np.zeros(dim)
        radii: Any = radius * np.ones(dim)
        message = "`norm` must be finite and above zero."
    else:
        is_pair = hasattr(bounds, "__len__") and len(bounds) == 2
        sides = [as_real(side, "bounds") for side in bounds] if is_pair else []
        if not sides or any(side.shape not in ((), (dim,)) for side in sides):
            raise ValueError(f"`bounds` must be (lower, upper), each one number or {dim} of them.")
        lower, upper = (side * np.full(dim, 0.5) for side in sides)
        with np.errstate(invalid="ignore"):
            centre, radii = lower + upper, upper - lower
        message = "`bounds` must be finite, with lower below upper, and are not for column {index}."
    bad = ~((radii > 0) & (radii < np.inf))
    raise_if(bad, message)
    limits = jnp.finfo(dtype)
    least = _FEWEST_VALUES * limits.eps * abs(centre) + float(limits.tiny) ** 0.5 / limits.eps
    bad = bad | (radii < least) | (radii > float(limits.max) ** 0.5 / _FEWEST_VALUES)
    raise_if(
        bad,
        f"A {dtype} mixture cannot hold the range of column {{index}}. Subtract a public offset "
        "from it, change its units, or use float64.",
    )
    radii = jnp.where(bad, jnp.nan, radii) if isinstance(radii, Array) else radii
    return Region(centre, radii, bounds is None)
