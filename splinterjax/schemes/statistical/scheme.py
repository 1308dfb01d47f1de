"""Statistical splinters: draws from mixtures, which do not depend on the query at all."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.core.checks import bad_rows, raise_if, require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.decoys.runs import load_run
from splinterjax.kernels.gaussian.sampling import choose_components, colour, draw_noise
from splinterjax.kernels.linalg.covariances import factor_and_whitener
from splinterjax.kernels.linalg.sorting import random_order
from splinterjax.kernels.runtime.batching import tiled_under_vmap
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.statistical.vectors import VectorSecret, VectorSplinters, rounding_error
from splinterjax.stats.mixture import Mixture, alike, random_mixture, require_mixture

_MAX_ERROR = 1e-3
_DEFAULT_COMPONENTS = 4
# Folded into the key, or queries drawn under the same key would share the splinters' bits.
_SUBKEY = int.from_bytes(b"splt")


@pytree
class Statistical:
    """The query is hidden perfectly, and the reply gives the client the whole database.

    Attributes:
        target: The mixture from which 2 × dim + 8 real splinters are drawn, by default a fixed
            `random_mixture`. They reveal it, so fit one only to data that may be known.
        decoy: One mixture, or a batch, from which more splinters are drawn. They hide which
            splinters carry weight, and add no privacy.
        decoys: How many of those there are. By default there are as many as real ones.

    >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]], public=True)
    >>> scores = sj.inner_products(sj.secret_key(), [1, 0], database, sj.Statistical())
    >>> np.allclose(scores, [1, 3], atol=1e-4)
    True
    """

    target: Mixture | None = None
    decoy: Mixture | None = None
    decoys: int | None = static(default=None)

    @classmethod
    def from_run(cls, folder: str | os.PathLike, decoys: int | None = None) -> "Statistical":
        """The target and the certified decoys in a folder that `splinterjax train` finished.

        Args:
            folder: The run's folder.
            decoys: How many decoy splinters to send.

        Returns:
            The scheme.
        """
        run = load_run(folder)
        return cls(run.target, run.decoys, decoys)

    def splint(
        self, key: Array, queries: Array, info: DatabaseInfo
    ) -> tuple[VectorSplinters, VectorSecret]:
        """One set of splinters for all the queries; `vmap` over keys gives each its own.

        Args:
            key: A `secret_key`.
            queries: Floats of shape (..., dim): unit for "cosine", and centred for "l2".
            info: The server's `info`.

        Returns:
            The splinters to send, and the secret to keep.
        """
        if self.target is not None:
            require_mixture(self.target, "target", info.dim)
        if self.decoy is None and self.decoys:
            raise ValueError("`decoys` counts draws from `decoy`; pass that mixture too.")
        if self.decoy is not None and getattr(self.decoy, "dim", None) != info.dim:
            raise ValueError(f"`decoy` must be a Mixture, or a batch, of dimension {info.dim}.")
        splinters, secret, bad = _splint(self, key, queries, info.centre, info.metric == "l2")
        raise_if(bad[0], "Query {index} holds NaN or infinity.")
        unsound = "holds NaN or infinity, or a covariance that is not positive definite."
        raise_if(bad[1], f"`target` {unsound}")
        if self.decoy is not None:
            raise_if(bad[2], f"{'Decoy {index} of ' * bool(bad[2].ndim)}`decoy` {unsound}")
        return splinters, secret


def _pooled(decoy: Mixture) -> Mixture:
    """A batch of mixtures as one, so that each draw comes from a member chosen at random."""
    batch = decoy.weights.ndim
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[batch:]), *alike(decoy))


def _about_centre(sources: list[Mixture], centre: Array) -> list[Mixture]:
    """For "l2" the queries are centred, and a target that was fitted to such rows must follow.

    The choice rests on the target and the public centre alone, so it shows nothing of a query.
    """
    mean = sources[0].mean()
    centre = centre.astype(mean.dtype)
    shift = jnp.where(jnp.linalg.norm(mean - centre) < jnp.linalg.norm(mean), centre, 0)
    return [dataclasses.replace(source, means=source.means - shift[None]) for source in sources]


def _is_unsound(source: Mixture, factors: Array, shape: tuple[int, ...]) -> Array:
    """Whether each member of a pooled batch of that shape would give draws that are not finite."""
    parts = (x.reshape(*shape, -1) for x in (source.weights, source.means, factors))
    return ~jnp.stack([jnp.isfinite(part).all(axis=-1) for part in parts]).all(axis=0)


def _draw(key: Array, sources: list[Mixture], factors: list[Array], counts: list[int]) -> tuple:
    """Each source's splinters, and a random order for them all."""
    uniform, normals = draw_noise(key, sum(counts), sources[0].means, uniforms=2)
    picks, parts = (jnp.split(x, np.cumsum(counts)[:-1]) for x in (uniform[:, 0], normals))
    draws = [
        colour(source.means, factor, choose_components(source.weights, pick), rows)
        for source, factor, pick, rows in zip(sources, factors, picks, parts, strict=True)
    ]
    return draws, random_order(uniform[:, 1])


def _whitener_of(rows: Array) -> Array:
    """W for which `rows @ W.T` has orthonormal columns, but for a shift that keeps W finite."""
    gram = matmul(rows.T, rows)
    shift = 4 * len(gram) * jnp.finfo(rows.dtype).eps
    return factor_and_whitener(gram * (1 + shift * jnp.eye(len(gram), dtype=rows.dtype)))[1]


def _coefficients(vectors: Array, queries: Array) -> Float[Array, "queries n"]:
    """The α with α·vectors = query of least Σα²‖z‖², which rounding follows."""
    weights = lax.rsqrt(jnp.sum(vectors**2, axis=1))
    # Two rounds of Cholesky QR: one alone squares the condition number.
    first = _whitener_of(weights[:, None] * vectors)
    basis = matmul(weights[:, None] * vectors, first.T)
    second = _whitener_of(basis)

    def solve(wanted: Array) -> Array:
        whitened = matmul(matmul(wanted, first.T), second.T)
        return matmul(matmul(whitened, second), basis.T) * weights[None]

    rough = solve(queries)
    return rough + solve(queries - matmul(rough, vectors))


@jax.jit(static_argnums=4)
def _splint(
    scheme: Statistical, key: Array, queries: Array, centre: Array | None, with_norms: bool
) -> tuple[VectorSplinters, VectorSecret, list[Array]]:
    *query_shape, dim = queries.shape
    rows, real = queries.reshape(-1, dim), 2 * dim + 8
    target = scheme.target or random_mixture(jax.random.key(0), dim, _DEFAULT_COMPONENTS)
    sources = [target] if scheme.decoy is None else [target, _pooled(scheme.decoy)]
    sources = jax.tree.map(lambda leaf: lax.stop_gradient(leaf).astype(rows.dtype), sources)
    if centre is not None and scheme.target is not None:
        sources = _about_centre(sources, lax.stop_gradient(centre))
    decoys = real if scheme.decoys is None else require_count(scheme.decoys, "decoys", 0)
    counts = [real, decoys][: len(sources)]
    factors = [source.factorise()[0] for source in sources]

    def one_set(key: Array, sources: list[Mixture], factors: list[Array], rows: Array) -> tuple:
        draws, order = _draw(jax.random.fold_in(key, _SUBKEY), sources, factors, counts)
        coefficients = _coefficients(draws[0], rows)
        padded = jnp.pad(coefficients, ((0, 0), (0, len(order) - real)))
        error = rounding_error(rows, coefficients, draws[0])
        return jnp.concatenate(draws)[order], padded[:, order], error

    set_bytes = sum(counts) * (dim + len(rows)) * rows.itemsize
    vectors, coefficients, error = tiled_under_vmap(one_set, set_bytes)(key, sources, factors, rows)
    norms = jnp.sum(rows**2, axis=1) if with_norms else None
    secret = VectorSecret(coefficients, error, norms, tuple(query_shape), _MAX_ERROR)
    batches = (), () if scheme.decoy is None else scheme.decoy.weights.shape[:-1]
    unsound = map(_is_unsound, sources, factors, batches)
    return VectorSplinters(vectors), secret, [bad_rows(rows), *unsound]
