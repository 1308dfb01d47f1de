"""What a server can work out from scores that the client later passes on."""

import numpy as np

import splinterjax as sj
from splinterjax.schemes.lattice.encoding import QUERY_NORM, UNIT
from splinterjax.schemes.lattice.ring import DEGREE
from tests.schemes.lattice.peeking import opened
from tests.watching import Watched

COUNT, DIM, BATCH = 2049, 383, 70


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


def test_disclosed_results_do_not_give_away_the_rest_of_their_batch(key, rng):
    records = rng.standard_normal((COUNT + 100, DIM), np.float32)
    records[:, 0] = 0
    replies = []
    server = Watched(sj.Database.from_records(records), lambda r: replies.append(r) or r)
    # Small results keep every bit in float32.
    queries = rng.normal(size=(BATCH, DIM)) * 1e-5
    queries[:, 0] = 1
    queries = np.float32(queries / np.linalg.norm(queries, axis=1, keepdims=True))
    disclosed = np.asarray(sj.inner_products(key, queries, server), float)[0]

    # The server solves b′ − a′·s = words modulo 4, for the secret of the disclosed query.
    (splinters,), (reply,) = server.seen, replies
    packing, bodies = server.info.layout("scores").packing(BATCH), np.asarray(reply.bodies)[0]
    words = np.rint(disclosed / UNIT / 2.0 ** np.asarray(server.info.exponents, int)).astype(int)
    values = (bodies - np.where(bodies & 1, -words, words)) % 4
    blocks, places = np.divmod(np.arange(len(records)), packing.block)
    lags = (places * packing.width)[:, None] - np.arange(DEGREE)[None]
    masks = np.asarray(reply.masks).astype(np.int8)
    matrix = masks[blocks[:, None], lags] * np.where(lags < 0, np.int8(-1), np.int8(1))
    low = solve_modulo_two(matrix, values)
    secret = low - 2 * solve_modulo_two(matrix, (values - matrix @ low) // 2)

    # That opens the disclosed query, even its first entry, which no record multiplies.
    found = np.array([opened(splinters, secret, query)[0, 0] for query in range(8)]) / QUERY_NORM
    assert (np.abs(found - queries[:8, 0]) < 2e-7).tolist() == [True] + [False] * 7
