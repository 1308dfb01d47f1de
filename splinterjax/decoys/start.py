"""A decoy's starting point, which is fitted to draws and never copied from the target."""

import jax
import jax.numpy as jnp
from jax import Array

from splinterjax.core.arrays import matmul
from splinterjax.decoys.parameters import Frame, frame_at
from splinterjax.kernels.linalg import factor_and_whitener
from splinterjax.kernels.sampling import draw_noise
from splinterjax.stats.em import fit_mixture
from splinterjax.stats.mixture import Mixture


def starting_frame(key: Array, target: Mixture, components: int) -> Frame:
    """Equal weights, and the moments of 4p+8 draws of each target component in rotation.

    With too few components for that, it is EM's fit to pooled draws.
    """
    draws = 4 * target.dim + 8
    if components < target.components:
        pooled = target.sample(key, 8 * draws * target.components)
        return frame_at(fit_mixture(jax.random.fold_in(key, 0), pooled, components).mixture)
    sources = jnp.argsort(-target.weights)[jnp.arange(components) % target.components]
    normals = draw_noise(key, components * draws, target.means, uniforms=0)[1]
    normals = normals.reshape(components, draws, target.dim)
    centres = normals.mean(axis=1, keepdims=True)
    spreads = matmul((normals - centres).mT, normals - centres) / (draws - 1)
    # The moments are taken before colouring, where they are well conditioned.
    factors, _ = factor_and_whitener(jnp.concatenate([target.covariances[sources], spreads]))
    colours, shapes = factors[:components], factors[components:]
    means = target.means[sources] + jnp.sum(colours * centres, axis=-1)
    return Frame(jnp.zeros(components, means.dtype), means, matmul(colours, shapes))
