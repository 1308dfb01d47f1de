"""The number of devices is fixed when JAX starts, so the check runs as its own program."""

import json
import os
import re
import subprocess
import sys

import jax
import numpy as np

import splinterjax as sj


def test_sharded_records_stay_sharded():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=200)


def main():
    rng, key = np.random.default_rng(0), sj.secret_key(bytes(32))
    records, query = rng.standard_normal((4100, 128), np.float32), rng.standard_normal(128, "f4")
    mesh = jax.make_mesh((4,), ("records",))
    sharded = jax.device_put(records, jax.NamedSharding(mesh, jax.P("records")))
    database = sj.Database.from_records(sharded, metric="l2")
    (segment,) = database.forward.segments
    for array in (segment.rows.values, *segment.spectrum):
        assert [4 * shard.data.size for shard in array.addressable_shards] == [array.size] * 4

    splinters, secret = sj.splint(key, query, database.info)
    respond = jax.jit(sj.respond).lower(key, database, splinters).compile()
    gathers = [line for line in respond.as_text().splitlines() if " all-gather(" in line]
    # Only arrays of the reply's size travel, and those are a small part of the table.
    sizes = [np.prod(json.loads(re.search(r"(\[[\d,]*\])", line)[1])) for line in gathers]
    assert 0 < max(sizes) < records.size
    scores = sj.unsplint(secret, respond(key, database, splinters))
    np.testing.assert_allclose(scores, -((records - query) ** 2).sum(axis=1), atol=1e-2)


if __name__ == "__main__":
    main()
