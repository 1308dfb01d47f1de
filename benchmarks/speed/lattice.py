"""Private queries beside TenSEAL and faiss, and the server's step beside a product in the clear."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import splinterjax as sj
from benchmarks.harness import Row, race, timed

DIM = 384


class PackedBFV:
    """SEAL's BFV on int8 values, with the coefficient packing of lattice splinters.

    This is the fastest use of TenSEAL that we found: its own CKKS `matmul` takes seconds.
    """

    DEGREE, WIDTH, PLAIN = 2048, 8, 2**20

    def __init__(self, records):
        from tenseal import sealapi as seal

        self.seal, self.count = seal, len(records)
        parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.BFV)
        parameters.set_poly_modulus_degree(self.DEGREE)
        parameters.set_coeff_modulus(seal.CoeffModulus.Create(self.DEGREE, [40]))
        parameters.set_plain_modulus(self.PLAIN)
        context = seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)
        secret = seal.KeyGenerator(context).secret_key()
        self.encryptor = seal.Encryptor(context, secret)
        self.decryptor = seal.Decryptor(context, secret)
        self.evaluator = seal.Evaluator(context)
        blocks = records.reshape(-1, self.DEGREE // self.WIDTH, DIM // self.WIDTH, self.WIDTH)
        self.blocks = [[self.plain(c.ravel()) for c in block.swapaxes(0, 1)] for block in blocks]
        for block in self.blocks:
            for plain in block:
                self.evaluator.transform_to_ntt_inplace(plain, context.first_parms_id())

    def plain(self, values):
        terms = [f"{v:X}x^{i}" for i, v in enumerate((values % self.PLAIN).tolist()) if v]
        return self.seal.Plaintext(" + ".join(reversed(terms)) or "0")

    def scores(self, query):
        seal, evaluator, sent = self.seal, self.evaluator, []
        for chunk in query.reshape(-1, self.WIDTH):
            sent.append(seal.Ciphertext())
            self.encryptor.encrypt_symmetric(self.plain(chunk[::-1]), sent[-1])
            evaluator.transform_to_ntt_inplace(sent[-1])
        scores, term, plain = [], seal.Ciphertext(), seal.Plaintext()
        for block in self.blocks:
            total = seal.Ciphertext()
            evaluator.multiply_plain(sent[0], block[0], total)
            for ciphertext, records in zip(sent[1:], block[1:], strict=True):
                evaluator.multiply_plain(ciphertext, records, term)
                evaluator.add_inplace(total, term)
            evaluator.transform_from_ntt_inplace(total)
            self.decryptor.decrypt(total, plain)
            scores += [plain[i] for i in range(self.WIDTH - 1, self.DEGREE, self.WIDTH)]
        return (np.array(scores) + self.PLAIN // 2) % self.PLAIN - self.PLAIN // 2


def three_steps(key, queries, database):
    splinters, secret = sj.splint(key, queries, database.info)
    return sj.unsplint(secret, sj.respond(key, database, splinters))


def megabytes(database, queries=1):
    return f"{database.info.traffic(queries).total / queries / 1e6:.2f} MB a query"


def one_query(key, rng):
    records, query = (np.rint(16 * rng.normal(size=s)).astype(int) for s in ((8192, DIM), DIM))
    peer, database = PackedBFV(records), sj.Database.from_records(records)
    bound = 3e-5 * np.linalg.norm(query) * np.linalg.norm(records, axis=1)

    def agree(ours, theirs):
        assert np.all(np.abs(ours - theirs) <= bound)

    for name, call in (("eager", three_steps), ("jitted", jax.jit(three_steps))):
        yield race(
            f"One private query, 8,192 × {DIM}, all three steps, {name}",
            lambda call=call: call(key, query, database),
            {"TenSEAL BFV, packed by hand": lambda: peer.scores(query)},
            agree=agree,
            note=megabytes(database),
        )


def server_step(key, rng, count):
    records = jnp.asarray(rng.standard_normal((count, DIM), np.float32))
    query = jnp.asarray(rng.standard_normal(DIM, np.float32))
    database, preparation = timed(lambda: sj.Database.from_records(records))
    splinters, secret = sj.splint(key, query, database.info)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(database)) / records.nbytes
    clear = jax.jit(jnp.matmul)
    yield race(
        f"The server's step, one query, {count:,} × {DIM}",
        lambda: sj.respond(key, database, splinters),
        {"The product in the clear": lambda: clear(records, query)},
        agree=lambda reply, exact: np.testing.assert_allclose(
            sj.unsplint(secret, reply), exact, atol=3e-5 * DIM
        ),
        note=f"{megabytes(database)}; prepared in {preparation:.1f} s, at {size:.2f}× the size",
    )
    return database


def updates(database, rng):
    records = rng.standard_normal((100, DIM), np.float32)
    size = f"{database.info.count:,} × {DIM}"
    yield race(f"Adding 100 records to {size}", lambda: database.add(records))
    spread = np.arange(20) * (database.info.count // 20)
    yield race(f"Removing 20 scattered records from {size}", lambda: database.remove(spread))
    with tempfile.TemporaryDirectory() as folder:
        sj.save(path := Path(folder) / "database", database)
        yield Row(f"Loading {size} from its file", timed(lambda: sj.load(path))[1])


def batch(key, rng):
    records, queries = (rng.standard_normal((n, DIM), np.float32) for n in (9000, 64))
    database = sj.Database.from_records(records)
    yield race(
        f"The ten nearest of 9,000 × {DIM}, for a batch of 64",
        lambda: sj.nearest(key, queries, database),
        note=megabytes(database, 64),
    )
    yield race(
        "The same 64 under vmap",
        lambda: jax.vmap(lambda query: sj.nearest(key, query, database))(queries),
        {"As a batch": lambda: sj.nearest(key, queries, database)},
        agree=lambda ours, theirs: np.testing.assert_allclose(ours[1], theirs[1], atol=0.01),
    )


def batch_sizes(key, rng, count):
    database = sj.Database.from_records(rng.standard_normal((count, DIM), np.float32))
    for size in (8, 32, 256):
        queries = rng.standard_normal((size, DIM), np.float32)
        yield race(
            f"The ten nearest of {count:,} × {DIM}, for a batch of {size}",
            lambda queries=queries: sj.nearest(key, queries, database),
            note=megabytes(database, size),
        )


def replaced(key, rng):
    records, query = (rng.standard_normal(shape, np.float32) for shape in ((2000, DIM), DIM))
    database = fresh = sj.Database.from_records(records)
    for turn in range(50):
        database = database.update(records, removed=np.arange(2000) + 2000 * turn)
    held = [sum(leaf.nbytes for leaf in jax.tree.leaves(each)) for each in (database, fresh)]
    yield race(
        f"One query of 2,000 × {DIM}, after replacing every record 50 times",
        lambda: sj.nearest(key, query, database),
        {"A fresh table": lambda: sj.nearest(key, query, fresh)},
        agree=lambda ours, theirs: np.testing.assert_array_equal(ours[0] % 2000, theirs[0]),
        note=f"{megabytes(database)} against {megabytes(fresh)}; {held[0] / held[1]:.2f}× the size",
    )


def large_batch(key, rng):
    import faiss

    records, queries = (rng.standard_normal((n, DIM), np.float32) for n in (200_000, 100))
    database, index = sj.Database.from_records(records), faiss.IndexFlatIP(DIM)
    index.add(records)
    yield race(
        f"The ten nearest of 200,000 × {DIM}, for a batch of 100",
        lambda: sj.nearest(key, queries, database),
        {"faiss, flat, in the clear": lambda: index.search(queries, 10)},
        agree=lambda ours, theirs: np.testing.assert_allclose(ours[1], theirs[0], atol=0.01),
        note=megabytes(database, 100),
    )


def rows(options):
    key, rng = sj.secret_key(), np.random.default_rng(0)
    yield from one_query(key, rng)
    yield from server_step(key, rng, 131_072)
    yield from batch(key, rng)
    yield from batch_sizes(key, rng, 9000)
    yield from replaced(key, rng)
    if not options.quick:
        yield from batch_sizes(key, rng, 200_000)
        yield from large_batch(key, rng)
        database = yield from server_step(key, rng, 1_000_000)
        yield from updates(database, rng)
