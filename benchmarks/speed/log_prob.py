"""The log density with its gradient, against NumPyro's and distrax's mixtures."""

from functools import partial

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions

import splinterjax as sj
from benchmarks.harness import race

# Points, components, dimension, whether diagonal, and whether each point has its own mixture.
SIZES = [
    (4096, 8, 4, False, True),
    (4096, 8, 4, True, True),
    (20_000, 16, 14, False, False),
    (5_000, 64, 384, True, False),
]


def ours(logits, means, factors, x, own):
    def log_prob(logits, means, factors, x):
        return sj.Mixture.from_factors(logits, means, factors).log_prob(x)

    return (jax.vmap(log_prob) if own else log_prob)(logits, means, factors, x)


def by_numpyro(logits, means, factors, x, own):
    if factors.ndim == means.ndim:
        components = distributions.Normal(means, factors).to_event(1)
    else:
        components = distributions.MultivariateNormal(means, scale_tril=factors)
    choice = distributions.Categorical(logits=logits)
    return distributions.MixtureSameFamily(choice, components).log_prob(x)


def by_distrax(logits, means, factors, x, own):
    is_diagonal = factors.ndim == means.ndim
    normal = distrax.MultivariateNormalDiag if is_diagonal else distrax.MultivariateNormalTri
    choice = distrax.Categorical(logits)
    return distrax.MixtureSameFamily(choice, normal(means, factors)).log_prob(x)


def problem(count, components, dim, is_diagonal, own):
    rng, shape = np.random.default_rng(0), (count,) * own + (components,)
    factors = rng.uniform(0.7, 1.4, (*shape, dim))
    if not is_diagonal:
        below = np.tril(rng.standard_normal((*shape, dim, dim)), -1) / dim
        factors = below + factors[..., None] * np.eye(dim)
    normals = (rng.standard_normal(size) for size in (shape, (*shape, dim), (count, dim)))
    logits, means, x = normals
    return [jnp.asarray(part, jnp.float32) for part in (logits, means, factors, x)]


def with_gradient(log_prob, own):
    return jax.jit(jax.value_and_grad(lambda *given: log_prob(*given, own).mean(), (0, 1, 2)))


def agree(found, expected):
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-4)
    for a, b in zip(found[1], expected[1], strict=True):
        a, b = (a, b) if a.ndim <= found[1][1].ndim else (np.tril(a), np.tril(b))
        np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max())


def compare(count, components, dim, is_diagonal, own):
    given = problem(count, components, dim, is_diagonal, own)
    peers = {"NumPyro": by_numpyro, "distrax": by_distrax}
    return race(
        f"`log_prob` and gradient, {count:,} points, {'a mixture each' if own else 'one mixture'}, "
        f"{components} {'diagonal' if is_diagonal else 'full'} components, p = {dim}",
        partial(with_gradient(ours, own), *given),
        {name: partial(with_gradient(peer, own), *given) for name, peer in peers.items()},
        agree=agree,
        seconds=1.0,
    )


def rows(options):
    for size in SIZES[:1] if options.quick else SIZES:
        yield compare(*size)
