"""The client's share of an outsourced inverse or solve, against doing the whole job locally."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import splinterjax as sj
from benchmarks.harness import duration, race, timed


class Replay:
    """A server that repeats its first reply, so that a repeated request costs only the client."""

    info = sj.Inverter().info
    reply = seconds = None

    def respond(self, key, splinters):
        if self.reply is None:
            jax.block_until_ready(splinters)
            self.reply, self.seconds = timed(partial(sj.respond, key, sj.Inverter(), splinters))
        return self.reply


def agree(ours, theirs):
    assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)


def rows(options):
    key, rng = sj.secret_key(), np.random.default_rng(0)
    for n in (1021,) if options.quick else (1021, 2048, 4096, 8009):
        # Dense and unsymmetric, so that no peer can take a short cut.
        host = rng.standard_normal((n, n), np.float32) / n**0.5 + 3 * np.eye(n, dtype=np.float32)
        matrix, rhs = jnp.asarray(host), jnp.ones(n)
        server = Replay()
        peers = {"jnp.linalg.inv": partial(jnp.linalg.inv, matrix)}
        if n < 8000:  # SciPy calls the same LAPACK, and would add half a minute here
            peers["scipy.linalg.inv"] = partial(scipy.linalg.inv, host, check_finite=False)
        row = race(
            f"The client's work for an inverse, n = {n:,}",
            partial(sj.inverse, key, matrix, server),
            peers,
            agree=agree,
            seconds=0.5,
        )
        row.first_call -= server.seconds
        row.note = f"the server's first call takes {duration(server.seconds)}"
        yield row
        if n >= 4096:
            yield race(
                f"The client's work for one solve, n = {n:,}",
                partial(sj.solve, key, matrix, rhs, server),
                {"jnp.linalg.solve": partial(jnp.linalg.solve, matrix, rhs)},
                agree=agree,
                seconds=0.5,
            )
