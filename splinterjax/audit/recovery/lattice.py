"""The library's own protocol as an oracle, and what the size of its replies allows."""

import math

import numpy as np
from scipy.special import entr

from splinterjax.audit.recovery.oracle import Oracle
from splinterjax.keys import secret_key
from splinterjax.schemes.lattice import Layout
from splinterjax.servers.database import Database
from splinterjax.tasks.products import inner_products

_BATCH = 64


class LatticeOracle(Oracle):
    """Scores from `inner_products` on a `Database` in this process, as an honest client gets them.

    As there, `noise` is relative to the query's norm: the server cannot see a query to cap it.
    Each pass of a query is counted, as a budget counts it.
    """

    def __init__(self, records: np.ndarray, noise: float, grid: float | None, seed: int) -> None:
        super().__init__(
            records, noise=noise * records.shape[1] ** 0.5, grid=grid, cap=1, seed=seed
        )
        self.noise = noise
        self.price = Database.from_records(self.records * self.step, noise=noise).info.passes

    def _replies(self, queries: np.ndarray, repeats: int) -> np.ndarray:
        # The mean of many replies is one reply with less noise. Larger records give that too, and
        # unlike a new `noise` they compile nothing.
        scale = self.step * (math.sqrt(repeats) if self.noise else 1)
        database = Database.from_records(self.records * scale, noise=self.noise, passes=self.price)
        # Batches of one size compile once.
        padded = np.pad(queries, ((0, -len(queries) % _BATCH), (0, 0)))
        batches = np.split(padded, len(padded) // _BATCH)
        key = secret_key(self.rng.bytes(32))
        scores = [inner_products(key, batch, database) for batch in batches]
        return np.concatenate(scores, dtype=float)[: len(queries)] / scale

    def reply_bytes(self, count: int) -> int:
        """The size of the reply to one query, from a database of `count` such records."""
        return Layout("scores", count, self.prior.dim).traffic(1).down

    def content_bytes(self, count: int) -> int:
        """The size of `count` such records, with each entry coded by how often its value occurs."""
        shares = np.unique(self.records, return_counts=True)[1] / self.records.size
        return math.ceil(count * self.prior.dim * entr(shares).sum() / math.log(256))
