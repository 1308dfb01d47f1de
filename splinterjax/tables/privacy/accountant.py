"""Adding noise to counts, and adding up what every release costs.

A release's *signal* is its squared sensitivity over its noise's variance. Gaussian releases compose
into one whose signal is their sum, even when each is chosen after seeing the others.
"""

from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy.special import ndtri

from splinterjax.stats.private.mechanism import signal_for


class Release(NamedTuple):
    """One line of the ledger. `delta` is the chance of showing a value that only one row holds."""

    purpose: str
    signal: float
    delta: float = 0.0


class Accountant:
    """The only source of noise in a table's fit. It refuses to pass its (ε, δ).

    `searches` is the most searches for unlisted values that will be made. They share half of δ.
    """

    def __init__(self, seed: bytes, epsilon: float, delta: float, searches: int) -> None:
        self.epsilon, self.delta = epsilon, delta
        self.ledger: list[Release] = []
        self.total = signal_for(epsilon, delta / 2 if searches else delta)
        self._searches_left = searches
        self._search_delta = delta / 2 / max(searches, 1)
        self._stream = Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor()

    @property
    def left(self) -> float:
        """The signal that is not yet spent."""
        return self.total - sum(release.signal for release in self.ledger)

    def spend(self, purpose: str, signal: float, delta: float = 0.0) -> None:
        """Enter a release in the ledger."""
        if not 0 < signal <= self.left:
            raise RuntimeError(f"The release of {purpose} would pass the privacy budget.")
        self.ledger.append(Release(purpose, signal, delta))

    def secret_bytes(self, count: int) -> bytes:
        """The next bytes of the secret stream."""
        return self._stream.update(bytes(count))

    def generator(self) -> np.random.Generator:
        """Random numbers that say nothing of the noise, for choices that need no secrecy."""
        return np.random.default_rng(list(self.secret_bytes(16)))

    def _noisy(self, counts: np.ndarray, deviation: float) -> np.ndarray:
        # Whole counts plus rounded noise are exactly the Gaussian mechanism, rounded afterwards.
        # So no gap between floats can show a count.
        words = np.frombuffer(self.secret_bytes(8 * counts.size), "<i8").reshape(counts.shape)
        sizes = ndtri(((words & (2**63 - 1)) + 0.5) / 2.0**64)
        return counts.astype(np.int64, casting="safe") + np.rint(
            np.copysign(sizes, words) * deviation
        )

    def release(
        self, purpose: str, counts: np.ndarray, deviation: float, reach: int = 1
    ) -> np.ndarray:
        """Noisy `counts`, of which one row changes at most `reach`, each by at most 1."""
        self.spend(purpose, reach / deviation**2)
        return self._noisy(counts, deviation)

    def search(
        self, purpose: str, counts: np.ndarray, listed: int, deviation: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The places and noisy counts of the first `listed` values, and of common other ones.

        The others are there only because some row holds them. So each must pass a threshold
        that a value held by one row passes with no more than this search's share of δ.
        """
        if not self._searches_left:
            raise RuntimeError(f"The search for {purpose} would pass the privacy budget.")
        self._searches_left -= 1
        self.spend(purpose, 1 / deviation**2, self._search_delta)
        noisy = self._noisy(counts, deviation)
        is_shown = noisy > 1.5 - deviation * ndtri(self._search_delta)
        is_shown[:listed] = True
        return np.flatnonzero(is_shown), noisy[is_shown]
