"""Budgets, restarts and refusals, against real server processes."""

import contextlib
import dataclasses
import http.client
import json
import re
import resource
import socket
import threading
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import jax
import numpy as np
import pytest

import splinterjax as sj
from benchmarks.faults.serving import running
from splinterjax.schemes.lattice import LatticeReply, Layout
from splinterjax.schemes.matrix import MatrixSplinters
from splinterjax.schemes.statistical.vectors import VectorSplinters
from splinterjax.service.server.endpoints import MOST_REQUESTS
from splinterjax.service.wire import decode, encode

RECORDS = np.random.default_rng(1).normal(size=(400, 6)).astype(np.float32)
BUDGET, NOISE = 200, 0.5
EYE = np.eye(3, dtype=np.float32)


def start(folder, *more, records=RECORDS, **options):
    np.save(path := folder / "records.npy", records)
    limits = "--max-body", 1, "--max-batch", 4, "--max-matrix", 8
    return running(folder, path, "--budget", BUDGET, "--noise", NOISE, *limits, *more, **options)


def splinters(number=0, queries=1, layout=Layout("scores", *RECORDS.shape)):  # noqa: B008
    like = layout.splinters_like(queries)
    arrays = np.full(like.seed.shape, number, np.uint32), np.ones(like.bodies.shape, np.uint32)
    return dataclasses.replace(like, seed=arrays[0], bodies=arrays[1])


def body(*arguments, **options):
    return encode(splinters(*arguments, **options))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (members := folder / "members.txt").write_text("ada\n")
    few_files = "sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"
    with start(folder, "--set", members, "--inverter", prefix=few_files) as started:
        yield started


@pytest.fixture
def token(server):
    return server.state.create_token(f"user{len(server.state.tokens())}")


def address_of(server):
    return "127.0.0.1", urlsplit(server.url).port


BAD_BODIES = {
    "truncated": (400, body()[:-1]),
    "end within the header": (400, body()[:40]),
    "not safetensors": (400, b'{"queries": [1, 2, 3]}'),
    "protocol version 1.*same release": (400, body().replace(b'version\\":3', b'version\\":1')),
    "not int32": (400, body().replace(b"U32", b"I32")),
    "not float32": (400, body().replace(b"U32", b"F32")),
    "not 'LatticeReply'": (400, encode(LatticeReply(EYE, EYE, EYE))),
    "NaN or infinity": (400, encode(MatrixSplinters(EYE * np.nan, EYE))),
    "`splinters.queries`|`splinters.bodies`": (
        400,
        encode(dataclasses.replace(splinters(queries=2), queries=1)),
    ),
    "without items": (400, body(layout=Layout("items", 3, 3))),
    "real-valued splinters": (403, encode(VectorSplinters(RECORDS[:6]))),
    "backward requests": (403, body(layout=Layout("gradients", 6, 400))),
    "over the limit of 1,048,576": (413, bytes(2**21)),
    "limit of 4.*max_batch": (413, body(queries=5)),
    "limit of 8.*max_matrix": (413, encode(MatrixSplinters(np.eye(9, dtype=np.float32), EYE))),
    "Content-Length": (411, [body()]),
}


@pytest.mark.parametrize("cause", BAD_BODIES)
def test_a_bad_body_is_refused_by_name_and_costs_nothing(server, token, cause):
    expected, sent = BAD_BODIES[cause]
    status, reply = server.post(token, sent)
    assert status == expected
    assert re.search(cause, json.loads(reply)["detail"])
    assert server.spent(token) == 0
    assert server.post(token, body())[0] == 200


def test_an_empty_batch_gets_no_scores(server, token):
    status, reply = server.post(token, body(queries=0))
    assert (status, server.spent(token)) == (200, 0)
    assert decode(reply, [LatticeReply]).bodies.shape == (0, 400)


def test_only_health_needs_no_token(server, token):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(server.url + "/health") as response:
        assert json.load(response)["status"] == "ready"
    assert server.post("", body())[0] == 401
    with pytest.raises(PermissionError, match="token"):
        sj.connect(server.url, token=token + "x")


def test_the_log_holds_no_token_and_no_payload(server, token):
    server.post(token, body().replace(b"scores", b"SECRET"))
    with socket.create_connection(address_of(server), 30) as sock:
        sock.sendall(f"GET /\0{token} SECRET\r\n\r\n".encode())
        assert b" 400 " in sock.recv(100)
    server.post(token, body())
    log = server.log.read_text()
    assert "200 database slots=1 charged=1" in log
    assert "SECRET" not in log
    assert "sj_" not in log


def test_noise_has_its_deviation_and_a_retry_cannot_average_it(server, token, key):
    remote, query = sj.connect(server.url, token=token), np.eye(6)[0]
    first, again, fresh = (
        np.asarray(sj.inner_products(each, query, remote))
        for each in (key, key, sj.secret_key(b"1" * 32))
    )
    assert np.std(first - RECORDS[:, 0]) == pytest.approx(NOISE, rel=0.25)
    assert np.std(first - fresh) == pytest.approx(NOISE * 2**0.5, rel=0.25)
    np.testing.assert_array_equal(first, again)
    assert server.spent(token) == 2


def test_a_layer_has_no_gradient_unless_the_operator_allows_it(server, token, key):
    remote = sj.connect(server.url, token=token)
    with pytest.raises(TypeError, match="no gradient"):
        jax.jit(jax.grad(lambda query: sj.inner_products(key, query, remote).sum()))(RECORDS[0])
    assert server.spent(token) == 0


def test_sixteen_clients_never_overspend_one_budget(server, token):
    def client(number):
        return [server.post(token, body(20 * number + turn))[0] for turn in range(20)]

    with ThreadPoolExecutor(16) as pool:
        statuses = Counter(status for each in pool.map(client, range(16)) for status in each)
    assert statuses == {200: BUDGET, 403: 16 * 20 - BUDGET}
    assert server.spent(token) == BUDGET


@contextlib.contextmanager
def stalled(server, token, count):
    """Requests that the server has admitted, whose bodies do not come."""
    head = f"POST /v1/respond HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            sock = stack.enter_context(socket.create_connection(address_of(server), 30))
            sock.sendall(f"{head}Content-Length: 9\r\nExpect: 100-continue\r\n\r\n".encode())
            assert b" 100 " in sock.recv(100)
        yield


def test_overload_is_refused_and_passes(server, token):
    second, third = (server.state.create_token(name) for name in ("second", "third"))
    with stalled(server, token, MOST_REQUESTS // 2):
        assert server.post(token, body())[0] == 429
        assert server.post(third, body())[0] == 200
        with stalled(server, second, MOST_REQUESTS // 2):
            assert server.post(third, body(1))[0] == 503
    assert sj.connect(server.url, token=token).remaining() == BUDGET
    assert server.spent(third) == 1


def test_more_idle_connections_than_files_do_not_stop_it(server, token):
    logged = server.log.stat().st_size
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(address_of(server), 30))
            for _ in range(300)
        ]
        assert server.post(token, body())[0] == 200
        assert idle[0].recv(1) == b""
    assert server.log.stat().st_size < logged + 200


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_is_named_and_charges_nothing(server, token):
    remote = sj.connect(server.url, token=token)
    usual = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, usual[1]))
    try:
        with pytest.raises(ConnectionError, match=r"507.*state folder.*disk"):
            remote.respond(None, splinters())
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, usual)
    assert server.spent(token) == 0
    remote.respond(None, splinters())
    assert server.spent(token) == 1


def test_charges_and_replies_survive_a_kill_but_not_a_change_of_data(tmp_path):
    answered, under_load = {}, threading.Event()

    def client(number):
        with contextlib.suppress(OSError, http.client.HTTPException):
            for turn in range(20 * number, 20 * number + 20):
                status, answered[turn] = server.post(token, body(turn))
                assert status == 200
                if len(answered) >= 30:
                    under_load.set()

    with start(tmp_path) as server, ThreadPoolExecutor(8) as pool:
        token = server.state.create_token("ada")
        clients = pool.map(client, range(8))
        assert under_load.wait(60)
        server.process.kill()
        list(clients)

    with start(tmp_path) as server:
        spent = server.spent(token)
        assert len(answered) <= spent <= len(answered) + 8
        for turn, reply in answered.items():
            assert server.post(token, body(turn)) == (200, reply)
        assert server.spent(token) == spent
        edition = sj.connect(server.url, token=token).catalogue.edition
    assert server.process.returncode == 0

    with start(tmp_path, records=-RECORDS) as server:
        turn, reply = answered.popitem()
        assert server.post(token, body(turn), **{"If-Match": f'"{edition}"'})[0] == 412
        status, changed = server.post(token, body(turn))
        assert (status, server.spent(token)) == (200, spent + 1)
        assert changed != reply
