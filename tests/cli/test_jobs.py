"""`query` cut short at each point."""

import errno
import hmac
import itertools
import json
import subprocess
import sys
import time
import zlib

import numpy as np
import pytest
from typer.testing import CliRunner

import splinterjax as sj
from benchmarks.faults.serving import COMMAND, running
from splinterjax.cli import query
from splinterjax.cli.app import create_app
from splinterjax.core.files import read_tensors
from splinterjax.service.client import checkpoints
from splinterjax.service.client.transport import Transport
from splinterjax.service.wire import VERSION

RECORDS = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)
QUERIES = np.random.default_rng(2).normal(size=(3, 3))
BEST = np.argsort(-QUERIES @ RECORDS.T)[:, :2]
TEXTS = np.array(["a", "b", "c", "d"])


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("queries.npy", QUERIES)
    held = sj.Database.from_records(RECORDS, passes=1), sj.ItemTable.from_items(TEXTS)
    with sj.serve(held, "state", budget=3, item_budget=6, max_batch=1) as started:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "jobs"))
        monkeypatch.setenv("SPLINTERJAX_TOKEN", started.state.create_token("ada"))
        yield started


def command(server):
    return ["query", "nearest", server.url, "queries.npy", "-k", "2", "--fetch", "-o", "out.json"]


def run(arguments):
    assert CliRunner().invoke(create_app("query"), arguments, catch_exceptions=False).exit_code == 0


def assert_finished(tmp_path):
    """The budget allows exactly this job, so nothing can have been paid twice."""
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["index"], result["item"]) == (BEST.tolist(), TEXTS[BEST].tolist())
    assert list((tmp_path / "jobs").rglob("*.safetensors")) == []


def test_a_job_survives_a_lost_reply_and_a_full_disk_at_every_step(server, tmp_path, monkeypatch):
    failed = set()

    def once(place, error):
        if place not in failed:
            failed.add(place)
            raise error

    def exchange(self, path, *arguments, usual=Transport.exchange):
        reply = usual(self, path, *arguments)
        if path == "/v1/respond":
            once(arguments[-1], TimeoutError())
        return reply

    def write(path, *arguments, usual=checkpoints.write_tensors):
        once(path, OSError(errno.ENOSPC, "No space left on device"))
        usual(path, *arguments)

    def as_json(result, usual=query._json):
        once("output", OSError(errno.ENOSPC, "No space left on device"))
        return usual(result)

    monkeypatch.setattr(Transport, "exchange", exchange)
    monkeypatch.setattr(checkpoints, "write_tensors", write)
    monkeypatch.setattr(query, "_json", as_json)
    (tmp_path / "out.json").write_text("old")
    for turn in itertools.count():
        try:
            run(command(server))
            break
        except (TimeoutError, OSError):
            assert (tmp_path / "out.json").read_text() == "old"
            assert turn < len(failed)
            assert not (tmp_path / "jobs" / "splinterjax").stat().st_mode & 0o77
    assert turn >= 11
    assert_finished(tmp_path)


def programs(cache):
    """The programs in JAX's cache, which is zlib unless Python or a package offers zstd."""
    stored = [path.read_bytes() for path in cache.glob("*-cache")]
    if not all(each.startswith(b"x") for each in stored):
        pytest.skip("The cache is not zlib.")
    return list(map(zlib.decompress, stored))


def holds(programs, words):
    """Whether some 32-bit words are in a program, as they are in memory or as varints."""

    def varint(word):
        return bytes([word]) if word < 128 else bytes([word & 127 | 128]) + varint(word >> 7)

    words = np.frombuffer(words, "<u4")[:3]
    forms = words.tobytes(), b"".join(map(varint, words.tolist()))
    return any(form in program for form in forms for program in programs)


def test_a_killed_job_goes_on_and_no_secret_reaches_the_compiled_programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "jobs"))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(cache := tmp_path / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    np.save("queries.npy", QUERIES)
    np.save("records.npy", RECORDS)
    (tmp_path / "items.txt").write_text("\n".join(TEXTS))
    options = "--items", "items.txt", "--passes", 1, "--budget", 3, "--item-budget", 6
    with running(tmp_path, "records.npy", *options, "--max-batch", 1) as server:
        monkeypatch.setenv("SPLINTERJAX_TOKEN", token := server.state.create_token("ada"))
        with subprocess.Popen([*COMMAND, *command(server)], stderr=subprocess.DEVNULL) as process:
            while not server.spent(token) and process.poll() is None:
                time.sleep(0.001)
            process.kill()
        (start,) = tmp_path.rglob("start.safetensors")
        seed = read_tensors(start)[1]["seed"].tobytes()
        subprocess.run([*COMMAND, *command(server)], check=True)
        assert_finished(tmp_path)
        # A program that held a key would be another program for each key.
        count = len(programs(cache))
        monkeypatch.setenv("SPLINTERJAX_TOKEN", server.state.create_token("alan"))
        subprocess.run([*COMMAND, *command(server)], check=True)
        assert len(programs(cache)) == count > 0

    key = hmac.digest(seed, f"{VERSION} scores-0".encode(), "sha256")
    server_key = server.state.execute("SELECT key FROM server")[0][0]
    for secret in (key, seed, server_key, RECORDS.tobytes(), np.float32(QUERIES).tobytes()):
        assert not holds(programs(cache), secret)
    closure = f"key = sj.secret_key({key}); jax.jit(lambda n: jax.random.fold_in(key, n))(1)"
    subprocess.run([sys.executable, "-c", f"import jax, splinterjax as sj; {closure}"], check=True)
    assert holds(programs(cache), key)


def test_a_task_that_the_server_lacks_names_what_is_missing(server):
    for task, option in [("contains", "a set"), ("inverse", "the inverter")]:
        with pytest.raises(ValueError, match=f"started without {option}"):
            run(["query", task, server.url, "queries.npy"])
