"""Running the query schemes on a table, and measuring what each side then holds."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.audit.leaks.chance import cosine_test, label_test, pairing_test
from splinterjax.audit.leaks.changes import change_leaks
from splinterjax.audit.leaks.reconstruction import every_estimate, unit_rows
from splinterjax.audit.leaks.report import Leak
from splinterjax.kernels.crypto.ring import centred
from splinterjax.kernels.runtime.float64 import in_float64
from splinterjax.keys import key_from_words
from splinterjax.published import DecoySplinters, GaussianSplinters, MixtureSplinters
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lattice import LatticeSplinters, Layout, ring
from splinterjax.schemes.lattice.scheme import Lattice
from splinterjax.schemes.protocol import ask, unsplint
from splinterjax.schemes.splint import splint
from splinterjax.schemes.statistical.scheme import Statistical
from splinterjax.schemes.statistical.vectors import VectorSplinters
from splinterjax.servers.database import Database
from splinterjax.stats.mixture import Mixture, random_mixture

# The paper asks for masks of large variance. This is in deviations of the data.
_MASK_DEVIATION = 100.0
_ROUNDING = 1e-4
QUERIES, RECORDS = 200, 256
# Above this many columns, the schemes' cubic steps outweigh compiling.
_WIDE = 128
_WIDE_STATISTICAL_QUERIES = 32


def real_splinters(dim: int) -> int:
    """How many the paper's schemes get: with as many decoys, fewer than `dim` where possible."""
    return int(np.clip((dim - 1) // 2, 2, 4))


def _schemes(key: Array, dim: int) -> dict[str, Any]:
    """Every scheme by name. Decoys come from the real mixtures, as if perfectly trained."""
    masks = real_splinters(dim) - 1
    keys, scale = jax.random.split(key, masks), _MASK_DEVIATION
    unit = jax.device_get(jax.vmap(random_mixture, (0, None, None))(keys, dim, 4))
    mixtures = Mixture(unit.weights, scale * unit.means, scale**2 * unit.covariances)
    return {
        "Lattice (default)": Lattice(),
        "Statistical": Statistical(),
        "Paper §3, Gaussian": GaussianSplinters(masks + 1, scale),
        "Paper §4, mixtures": MixtureSplinters(mixtures),
        "Paper §5, decoys": DecoySplinters(mixtures, mixtures, tagged=1, untagged=0),
    }


@jax.jit
def _lattice_vectors(splinters: LatticeSplinters) -> Array:
    packing = Layout(splinters.operation, splinters.count, splinters.dim).packing(1)
    # Packing the numbers 1 to dim shows where each coordinate lies, and with which sign.
    numbers = packing.query_chunks(jnp.arange(1, packing.dim + 1)[None])
    numbers = packing.query_polynomials(numbers).reshape(-1)
    places = jnp.flatnonzero(numbers, size=packing.dim)
    places = places[jnp.abs(numbers[places]).argsort()]

    def coefficients(seed: Array, bodies: Array) -> Array:
        both = jnp.stack([ring.uniform(seed, jnp.arange(len(bodies))), ring.unpack(bodies)])
        return centred(both).astype(jnp.float32).reshape(2, -1)

    both = in_float64(coefficients, splinters.seed, splinters.bodies[0])
    return both[:, places] * jnp.sign(numbers[places])[None]


def seen_vectors(splinters: Any) -> np.ndarray:
    """One query's splinters as vectors. For the lattice: a and b, where b carries the query."""
    if isinstance(splinters, VectorSplinters):
        return np.asarray(splinters.vectors, np.float64)
    if not isinstance(splinters, LatticeSplinters):
        raise TypeError(f"`splinters` must hide a query, not be {type(splinters).__name__}.")
    # A batch is packed otherwise, and reading it as one query would hide any leak.
    if splinters.queries != 1 or splinters.seed.ndim != 1:
        raise ValueError("`splinters` hold a batch of queries; splint each one by itself.")
    return np.asarray(_lattice_vectors(splinters), np.float64)


def server_views(
    scheme: Any, keys: list[Array], queries: np.ndarray, info: DatabaseInfo
) -> Iterator[np.ndarray]:
    """What the server sees of each query, sent by itself."""
    if info.dim > _WIDE and not isinstance(scheme, Lattice | Statistical):
        # The paper's schemes give each query of a batch its own set, and factorise mixtures once.
        return iter(seen_vectors(splint(keys[0], queries, info, scheme)[0]))
    return (seen_vectors(splint(keys[i], x, info, scheme)[0]) for i, x in enumerate(queries))


def _server_leaks(
    name: str,
    views: Iterator[np.ndarray],
    queries: np.ndarray,
    labels: np.ndarray | None,
    shape: tuple[int, ...],
) -> tuple[list[Leak], np.ndarray]:
    """Score each method on what was seen of each query. Also the best method's first estimate."""
    units = unit_rows(queries)
    found = [every_estimate(view, shape, units) for view in views]
    singular, smoothest, picks = map(np.array, zip(*found, strict=True))
    tests = cosine_test(singular, queries), cosine_test(smoothest, queries)
    # Multiples of one record share every span, so picking any of them is right.
    alike = np.abs(units[picks] @ units.T) > 1 - 1e-9
    leaks = [
        Leak.of(name, "query, by least singular vector", "cosine", tests[0]),
        Leak.of(name, "query, by smoothness", "cosine", tests[1]),
        Leak.of(name, "query, among known rows", "share right", pairing_test(alike)),
    ]
    if labels is not None:
        signs = np.sign(singular @ np.linalg.svd(singular, full_matrices=False)[2][0])
        test = label_test(singular * signs[:, None], labels)
        leaks += Leak.of_labels(name, "query's label", test)
    gains = [test.score - test.chance for test in tests]
    return leaks, (singular, smoothest)[int(np.argmax(gains))][0].reshape(shape)


def _share_recovered(vectors: np.ndarray, products: np.ndarray, records: np.ndarray) -> float:
    """The mean share of a record's squared norm that least squares gets from its products."""
    missed = np.linalg.lstsq(vectors, products)[0].T - records
    return float(1 - np.mean(np.sum(missed**2, axis=1) / np.sum(records**2, axis=1)))


def _client_leaks(name: str, scheme: Any, key: Array, database: Database) -> list[Leak]:
    """What a client that follows the protocol learns of the records, beyond one answer."""
    records, dim = np.asarray(database.records, np.float64), database.info.dim
    queries = np.linalg.qr(np.random.default_rng(0).standard_normal((dim, dim), np.float32))[0]

    def equations(query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        splinters, secret = splint(key, query, database.info, scheme)
        reply = ask(key, database, splinters)
        if isinstance(splinters, LatticeSplinters):
            return query[None], np.asarray(unsplint(secret, reply), np.float64)[None]
        return seen_vectors(splinters), np.asarray(reply.products, np.float64)

    answer = _share_recovered(queries[:1], queries[:1] @ records.T, records)

    def leak(recovers: str, count: int, by_design: bool) -> Leak:
        vectors, products = map(np.vstack, zip(*map(equations, queries[:count]), strict=True))
        score = _share_recovered(vectors, products, records)
        broken = score > answer + _ROUNDING
        return Leak(name, "client", recovers, "share", score, answer, broken, by_design)

    leaks = [leak("records, from one reply", 1, isinstance(scheme, Statistical))]
    if isinstance(scheme, Lattice):
        leaks.append(leak(f"records, from {dim} replies", dim, True))
        bounds = 2.0 ** np.asarray(database.info.exponents, np.float64)
        norms = np.linalg.norm(records, axis=1)
        test = pairing_test(np.exp(-np.abs(np.log(bounds[:, None] / 2**0.5 / norms[None]))))
        norm_leak = Leak.of(name, "records' norms, from info", "ratio", test)
        leaks.append(norm_leak._replace(party="client", by_design=True))
    return leaks


def query_leaks(
    key: Array,
    plain_key: Array,
    rows: np.ndarray,
    labels: np.ndarray | None,
    shape: tuple[int, ...],
    progress: Callable[[str], object],
) -> tuple[list[Leak], dict[str, np.ndarray]]:
    """Run each scheme, with the first rows as queries and the last as records.

    It also returns the first query, and the server's best estimate of it under each scheme.
    """
    dim, records = rows.shape[1], rows[-RECORDS:]
    # Further passes are further ciphertexts of the same kind, so one pass stands for them.
    database = Database.from_records(records, public=True, passes=1)
    # Split on the host, since indexing an array of keys is a program of its own.
    words = np.asarray(jax.random.key_data(jax.random.split(key, QUERIES)))
    keys = list(map(key_from_words, words))
    leaks, example = [], {"A row of the table": rows[0].reshape(shape)}
    for name, scheme in _schemes(plain_key, dim).items():
        progress(name)
        is_slow = isinstance(scheme, Statistical) and dim > _WIDE
        count = _WIDE_STATISTICAL_QUERIES if is_slow else QUERIES
        queries, marks = rows[:count], None if labels is None else labels[:count]
        views = server_views(scheme, keys, queries, database.info)
        found, example[name] = _server_leaks(name, views, queries, marks, shape)
        leaks += found + _client_leaks(name, scheme, key, database)
        if isinstance(scheme, Lattice):
            leaks += change_leaks(name, key, records)
    return leaks, example
