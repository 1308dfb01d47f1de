"""Reading splinters with their secret, in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

from splinterjax.schemes.lattice import ring

_TWIST = np.exp(1j * np.pi * np.arange(ring.DEGREE) / ring.DEGREE)


def spectrum(coefficients):
    """The values at the roots of X^N + 1."""
    return np.fft.fft(coefficients * _TWIST)


def coefficients(values):
    """The inverse of `spectrum`."""
    return (np.fft.ifft(values) / _TWIST).real


@jax.jit
def _polynomials(seed, bodies):
    return ring.uniform(seed, jnp.arange(len(bodies))), ring.unpack(bodies)


def opened(splinters, secret, query=0):
    """b − a·s for one query: its polynomials, plus their errors."""
    with jax.enable_x64(True):
        masks, bodies = map(np.asarray, _polynomials(splinters.seed, splinters.bodies[query]))
    low, high = (
        np.rint(coefficients(spectrum(limb) * spectrum(np.asarray(secret)))).astype(np.int64)
        for limb in (masks % 2**24, masks >> 24)
    )
    return (bodies - low - (high << 24) + 2**47) % 2**48 - 2**47
