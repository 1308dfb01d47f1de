"""The splinters of §3 to §5: x = Σ α_i z_i, with random z_i and a last one computed from x.

The query lies in the span of what is sent, decoys or not. `splinterjax.audit` finds it there.
"""

import abc
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.arrays import ArrayLike, as_floats
from splinterjax.core.checks import bad_rows, raise_if, require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.decoys.runs import load_run
from splinterjax.kernels.gaussian.sampling import draw_normals
from splinterjax.kernels.linalg.sorting import random_order
from splinterjax.keys import bind_key
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.statistical.vectors import VectorSecret, VectorSplinters, rounding_error
from splinterjax.stats.mixture import Mixture

_MAX_ERROR = 1e-3
_FRACTION_BITS = {16: 10, 32: 23, 64: 52}


def draw_coefficients(key: Array, shape: tuple[int, ...], bits: int, dtype: Any) -> Array:
    """Secret coefficients α of `bits` bits, uniform over the floats with magnitude in [½, 2).

    The paper gives no range. A wide one would overflow, or lose the query to rounding.
    """
    if bits not in _FRACTION_BITS:
        raise ValueError(f"`bits` must be 16, 32 or 64, not {bits!r}.")
    if bits > 8 * jnp.dtype(dtype).itemsize:
        raise ValueError("`bits=64` needs float64 input, with jax_enable_x64 on.")
    octave, fraction = jax.random.uniform(key, (2, *shape), dtype)
    steps = 2.0 ** _FRACTION_BITS[bits]
    scale = jnp.where(octave < 0.5, -1, 1) * jnp.where((octave < 0.25) | (octave >= 0.75), 1, 0.5)
    return scale * (1 + jnp.floor(fraction * steps) / steps)


class _Published(abc.ABC):
    @abc.abstractmethod
    def _draw(self, key: Array, rows: Array) -> tuple[Array, Array]:
        """Check the options, and draw all that does not depend on the queries.

        Returns:
            For each query, the random real splinters followed by the decoys, of shape
            (queries, drawn, dim), and the α of every real splinter, of shape (queries, real).
        """

    def splint(
        self, key: Array, queries: Array, info: DatabaseInfo
    ) -> tuple[VectorSplinters, VectorSecret]:
        """Draw a fresh set for each query. Users call this through `sj.splint`.

        Args:
            key: A secret key.
            queries: Vectors of shape (..., dim).
            info: The database's public description.

        Returns:
            The splinters and the secret. Without decoys, the splinter that is computed from the
            query comes last.
        """
        splinters, secret, bad = _splint(self, key, queries, info.metric == "l2")
        raise_if(bad[0], "Query {index} holds NaN or infinity.")
        raise_if(bad[1], "The scheme's deviation or mixtures give splinters that are not finite.")
        return splinters, secret


@jax.jit(static_argnums=3)
def _splint(scheme: _Published, key: Array, queries: Array, with_norms: bool) -> tuple:
    *sets, dim = queries.shape
    rows = queries.reshape(-1, dim)
    for_draws, for_order = jax.random.split(bind_key(key, type(scheme).__name__, rows))
    drawn, coefficients = lax.stop_gradient(scheme)._draw(for_draws, rows)
    masks, decoys = jnp.split(drawn, [coefficients.shape[1] - 1], axis=1)
    last = (rows - jnp.sum(coefficients[:, :-1, None] * masks, axis=1)) / coefficients[:, -1:]
    vectors = jnp.concatenate([masks, last[:, None], decoys], axis=1)
    coefficients = jnp.pad(coefficients, ((0, 0), (0, decoys.shape[1])))
    if decoys.shape[1]:
        scores = jax.random.uniform(for_order, (coefficients.size,), jnp.float32)
        order = jax.vmap(random_order)(scores.reshape(coefficients.shape))
        vectors = jnp.take_along_axis(vectors, order[:, :, None], axis=1)
        coefficients = jnp.take_along_axis(coefficients, order, axis=1)
    error = jax.vmap(rounding_error)(rows[:, None], coefficients[:, None], vectors)
    norms = jnp.sum(queries**2, axis=-1, keepdims=True) if with_norms else None
    sent = vectors.shape[1]
    secret = VectorSecret(
        coefficients.reshape(*sets, 1, sent), error.reshape(*sets, 1), norms, (), _MAX_ERROR
    )
    bad = bad_rows(rows), ~jnp.isfinite(drawn).all()
    return VectorSplinters(vectors.reshape(*sets, sent, dim)), secret, bad


@pytree
class GaussianSplinters(_Published):
    """§3.1: Gaussian draws, and the query less their sum, each divided by a secret coefficient.

    Attributes:
        splinters: How many real splinters each query has, counting the computed one.
        deviation: That of the draws. It broadcasts to (splinters − 1, dim).
        decoys: How many more such draws are shuffled in, with coefficients of zero.
        bits: The precision of the coefficients: 16, 32 or 64.

    >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]], public=True)
    >>> print(sj.inner_products(sj.secret_key(), [1, 0], database, GaussianSplinters()).round(2))
    [1. 3.]
    """

    splinters: int = static(default=4)
    deviation: ArrayLike = 10.0
    decoys: int = static(default=0)
    bits: int = static(default=32)

    def _draw(self, key: Array, rows: Array) -> tuple[Array, Array]:
        (queries, dim), masks = rows.shape, require_count(self.splinters, "splinters", 2) - 1
        drawn = masks + require_count(self.decoys, "decoys", 0)
        deviations = as_floats(self.deviation, "deviation").astype(rows.dtype)
        try:
            deviations = jnp.broadcast_to(deviations, (masks, dim))[jnp.arange(drawn) % masks]
        except ValueError:
            raise ValueError(
                f"`deviation` must broadcast to ({masks}, {dim}), but is {deviations.shape}."
            ) from None
        for_draws, for_coefficients = jax.random.split(key)
        alphas = draw_coefficients(for_coefficients, (queries, drawn + 1), self.bits, rows.dtype)
        normals = draw_normals(for_draws, (queries, drawn, dim), rows.dtype)
        real = jnp.concatenate([alphas[:, :masks], alphas[:, -1:]], axis=1)
        return normals * deviations[None] / alphas[:, :-1, None], real


def _require_batch(mixtures: Any, name: str, dim: int) -> int:
    if not (isinstance(mixtures, Mixture) and mixtures.weights.ndim == 2 and mixtures.dim == dim):
        raise ValueError(
            f"`{name}` must be a batch of mixtures of dimension {dim}, one for each random "
            "splinter, such as jax.vmap(random_mixture, (0, None, None))(keys, dim, components)."
        )
    return require_count(len(mixtures.weights), f"len({name}.weights)")


def _sample_each(key: Array, mixtures: Mixture, rows: Array, each: int) -> Array:
    """For every query, `each` rounds of one draw from every mixture of a batch."""
    mixtures = jax.tree.map(lambda leaf: leaf.astype(rows.dtype), mixtures)
    return lax.collapse(mixtures.sample(key, (len(rows), each)), 1, 3)


@pytree
class MixtureSplinters(_Published):
    """§4: one splinter from each of a batch of mixtures, and one computed from the query.

    Attributes:
        mixtures: A batch with one mixture for each random splinter.
        bits: The precision of the coefficients: 16, 32 or 64.
    """

    mixtures: Mixture
    bits: int = static(default=32)

    def _draw(self, key: Array, rows: Array) -> tuple[Array, Array]:
        return DecoySplinters(self.mixtures, self.mixtures, 0, 0, self.bits)._draw(key, rows)


@pytree
class DecoySplinters(_Published):
    """§5: `MixtureSplinters`, shuffled among decoys whose coefficients are zero.

    Attributes:
        mixtures: A batch with one mixture for each random splinter.
        decoys: A batch with a decoy for each of those, such as `jax.vmap(fit_decoy)` trains.
        tagged: How many draws of each decoy are shuffled in.
        untagged: How many further draws of each of `mixtures` are shuffled in.
        bits: The precision of the coefficients: 16, 32 or 64.
    """

    mixtures: Mixture
    decoys: Mixture
    tagged: int = static(default=1)
    untagged: int = static(default=1)
    bits: int = static(default=32)

    @classmethod
    def from_run(
        cls, folder: str | os.PathLike, masks: int = 2, **options: int
    ) -> "DecoySplinters":
        """The scheme for a trained folder's target, with its certified decoys in rotation.

        Args:
            folder: A folder that `train_decoys` has finished.
            masks: How many random splinters each query has, all drawn from the target.
            **options: `tagged`, `untagged` and `bits`.

        Returns:
            The scheme.
        """
        run = load_run(folder)
        members = np.arange(require_count(masks, "masks")) % len(run.decoys.weights)
        copies = jax.tree.map(lambda leaf: leaf[None].repeat(masks, axis=0), run.target)
        return cls(copies, run.decoys[members], **options)

    def _draw(self, key: Array, rows: Array) -> tuple[Array, Array]:
        masks = _require_batch(self.mixtures, "mixtures", rows.shape[1])
        if (given := _require_batch(self.decoys, "decoys", rows.shape[1])) != masks:
            raise ValueError(f"`decoys` must hold {masks} mixtures like `mixtures`, not {given}.")
        for_own, for_tagged, for_coefficients = jax.random.split(key, 3)
        rounds = 1 + require_count(self.untagged, "untagged", 0)
        drawn = [_sample_each(for_own, self.mixtures, rows, rounds)]
        if require_count(self.tagged, "tagged", 0):
            drawn.append(_sample_each(for_tagged, self.decoys, rows, self.tagged))
        alphas = draw_coefficients(for_coefficients, (len(rows), masks + 1), self.bits, rows.dtype)
        return jnp.concatenate(drawn, axis=1), alphas
