"""What a server can work out from scores or gradients that the client later passes on."""

import jax
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.schemes.lattice import scheme
from splinterjax.schemes.lattice.encoding import FRACTION_BITS, QUERY_NORM, UNIT
from splinterjax.schemes.lattice.ring import DEGREE
from splinterjax.schemes.lattice.table import read_values
from tests.schemes.lattice.peeking import coefficients, opened, spectrum
from tests.watching import Watched

COUNT, DIM, BATCH = 2049, 383, 70


@pytest.fixture(params=["exact scores", "the client's noise"])
def leaks(request, monkeypatch):
    if request.param == "exact scores":
        monkeypatch.setattr(scheme, "client_deviation", lambda *_: 0.0)
    return request.param == "exact scores"


def solve_modulo_two(matrix, values):
    pivots = {}
    for row in np.packbits(np.column_stack([values, matrix]) & 1, axis=1, bitorder="little"):
        row = int.from_bytes(row.tobytes(), "little")
        while row > 1 and row.bit_length() in pivots:
            row ^= pivots[row.bit_length()]
        pivots[row.bit_length()] = row
    known = 1
    for place in range(2, DEGREE + 2):
        known |= ((pivots[place] & known).bit_count() & 1) << place - 1
    return np.array([known >> place & 1 for place in range(1, DEGREE + 1)])


def secret_from(words, reply, packing):
    """Solve b′ − a′·s = `words` modulo 4, where `words` are the first few queries' scores."""
    queries, records = np.argwhere(words)[: DEGREE + 60].T
    blocks, places = np.divmod(records, packing.block)
    lags = (places * packing.width * packing.stride + queries)[:, None] - np.arange(DEGREE)
    masks = np.asarray(reply.masks).astype(np.int8)
    matrix = masks[blocks[:, None], lags] * np.where(lags < 0, np.int8(-1), np.int8(1))
    values = (np.asarray(reply.bodies)[queries, records] - words[queries, records]) % 4
    low = solve_modulo_two(matrix, values)
    return low - 2 * solve_modulo_two(matrix, (values - matrix @ low) // 2)


@pytest.mark.parametrize("operation", ["scores", "gradients"])
def test_disclosed_results_do_not_give_away_the_rest_of_their_batch(operation, leaks, key, rng):
    records = rng.standard_normal((COUNT, DIM), np.float32)
    records[0] = records[:, 0] = 0
    replies = []
    server = Watched(
        sj.Database.from_records(records, gradients=True), lambda r: replies.append(r) or r
    )
    # Small results keep every bit in float32.
    private = rng.normal(size=(BATCH, DIM if operation == "scores" else COUNT)) * 1e-5
    private[:, 0] = 1
    private = np.float32(private / np.linalg.norm(private, axis=1, keepdims=True))
    if operation == "scores":
        results = sj.inner_products(key, private, server)
    else:
        pull_back = jax.vjp(lambda x: sj.inner_products(key, x, server), records[:BATCH])[1]
        (results,) = pull_back(private)

    splinters, reply = server.seen[-1], replies[-1]
    packing = server.info.layout(operation).packing(BATCH)
    exponents = np.asarray(server.info.published(operation)[1], int)
    words = np.rint(
        np.asarray(results[:6], float) / UNIT / 2.0 ** np.maximum(exponents, -99)
    ).astype(int)
    secret = secret_from(words, reply, packing)
    found = -opened(splinters, secret)[0, DEGREE - packing.stride + 7] / QUERY_NORM
    assert (abs(found - private[7, 1]) < 2e-7) == leaks


def test_a_million_scores_of_eight_columns_do_not_determine_the_errors(leaks, key, rng):
    records, query = rng.standard_normal((10**6, 8), np.float32), np.eye(8)[0]
    database = sj.Database.from_records(records, passes=1)
    splinters, secret = sj.splint(key, query, database.info)
    scores = np.asarray(sj.unsplint(secret, sj.respond(key, database, splinters)), float)
    sizes = np.linalg.norm(records, axis=1)
    assert np.all(np.abs(scores - records[:, 0]) <= 3e-5 * np.sqrt(10**6 / (5000 * 8)) * sizes)

    # At each frequency, the scores are 488 noisy equations in the 8 polynomials x + e.
    used = len(records) // DEGREE * DEGREE
    words = scores / UNIT / 2.0 ** np.asarray(database.info.exponents, int) * 2**16
    integers = read_values(database.forward, np.arange(used)) >> FRACTION_BITS
    columns = spectrum(integers.reshape(-1, DEGREE, 8).swapaxes(1, 2)).transpose(2, 0, 1)
    values = spectrum(words[:used].reshape(-1, DEGREE)).T[:, :, None]
    adjoint = columns.conj().swapaxes(1, 2)
    estimate = coefficients(np.linalg.solve(adjoint @ columns, adjoint @ values)[:, :, 0].T)
    missed = np.std(estimate - opened(splinters, secret.kept.secrets[0])[:8])
    # The errors' own deviation is 3.24. This regression also leaves the FFT's rounding in.
    assert missed < 1 if leaks else missed > 2.5


def test_the_clients_noise_follows_its_key_and_the_reply(key, rng):
    database = sj.Database.from_records(np.zeros((COUNT, DIM)) + np.eye(DIM)[0])
    splinters, secret = sj.splint(key, np.eye(DIM)[1], database.info)
    first, again, other = (
        np.asarray(sj.unsplint(secret, sj.respond(server_key, database, splinters))) / UNIT
        for server_key in (key, key, jax.random.fold_in(key, 1))
    )
    np.testing.assert_array_equal(first, again)
    # With the same noise twice, the difference would be the server's rounding alone, about 20.
    assert np.std(first - other) > 200
