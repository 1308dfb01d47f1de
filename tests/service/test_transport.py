"""The client against a scripted server on loopback, which misbehaves."""

import contextlib
import gzip
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import splinterjax as sj
from splinterjax.schemes.lookup.grid import Grid
from splinterjax.schemes.lookup.messages import ItemTableInfo
from splinterjax.schemes.matrix import InverterInfo, MatrixReply, MatrixSplinters
from splinterjax.schemes.messages import Limits
from splinterjax.service.catalogue import Catalogue
from splinterjax.service.wire import encode

EYE = np.eye(2, dtype=np.float32)
REQUEST, REPLY = MatrixSplinters(EYE, EYE), encode(MatrixReply(EYE, EYE))


def http(body, status=200, extra=""):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{extra}\r\n".encode() + body


def describing(items=None):
    return http(encode(Catalogue(None, items, None, InverterInfo(), Limits(), "e0")))


@pytest.fixture
def script():
    """Connect to a server that gives these responses in turn, and hangs up after each."""
    responses = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            response = responses.pop(0)
            with contextlib.suppress(OSError):
                for piece in [response] if isinstance(response, bytes) else response:
                    self.wfile.write(piece)

        do_GET = do_POST

    def connect(*given, **options):
        responses.extend(given)
        return sj.connect(f"http://127.0.0.1:{server.server_port}", token="t", **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield connect
        server.shutdown()


def test_a_closed_connection_and_a_busy_server_are_tried_again(script, key):
    remote = script(describing(), http(b"", 503), http(REPLY)[:-1], http(b"", 429), http(REPLY))
    np.testing.assert_array_equal(sj.respond(key, remote, REQUEST).large, EYE)


@pytest.mark.parametrize(
    ("response", "error", "cause"),
    [
        (http(encode(MatrixReply(EYE[:1], EYE))), ValueError, r"must be float32\[2, 2\]"),
        (http(encode(MatrixReply(EYE.astype(float), EYE))), ValueError, "not float64"),
        (http(encode(REQUEST)), ValueError, "type MatrixReply"),
        (http(REPLY.replace(b'version\\":3', b'version\\":1')), ValueError, "version 1"),
        (http(REPLY[:-1]), ValueError, "truncated"),
        (http(bytes(10**5)), ValueError, "too long"),
        (http(gzip.compress(REPLY), extra="Content-Encoding: gzip\r\n"), ValueError, "safetensors"),
        (b"HTTP/1.1 200 X\r\n\r\n" + bytes(10**5), ValueError, "too long"),
        (http(b"", 307, "Location: /elsewhere\r\n"), ConnectionError, "307"),
        (http(b"<html>", 404), ValueError, "Is it a splinterjax server"),
        (http(b'{"detail": "a\\u001b[2Jb"}', 403), PermissionError, r"a \[2Jb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_response_is_an_error_that_names_the_cause(script, key, response, error, cause):
    remote = script(describing(), response)
    with pytest.raises(error, match=cause):
        sj.respond(key, remote, REQUEST)


def test_a_proxy_in_the_environment_is_not_used(script, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert script(describing()).limits.batch == Limits.batch


def test_a_trickle_cannot_outlast_the_timeout(script):
    def trickle():
        for byte in describing():
            time.sleep(0.01)
            yield bytes([byte])

    with pytest.raises(TimeoutError, match=r"0\.2 s"):
        script(trickle(), timeout=0.2)


def test_a_flood_is_cut_short_whatever_its_framing(script, key):
    flood = iter(
        [b"HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n", *[bytes(2**20)] * 99]
    )
    remote = script(describing(), flood, http(b"", 500))
    with pytest.raises((ConnectionError, ValueError)):
        sj.respond(key, remote, REQUEST)
    assert len(list(flood)) > 50


def test_a_server_cannot_make_the_client_allocate_without_bound(script):
    with pytest.raises(ValueError, match="max_reply"):
        script(describing(ItemTableInfo(Grid("items", 1, 2**40), 1, "a")))


def test_a_task_that_the_server_lacks_is_named(script, key):
    with pytest.raises(TypeError, match="DatabaseInfo"):
        sj.nearest(key, [1.0], script(describing()))


def test_an_absent_server_and_bad_options_are_named():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ConnectionError, match="refused"):
            sj.connect(url, token="t")
        with pytest.raises(ValueError, match="`timeout`"):
            sj.connect(url, token="t", timeout=0)
        with pytest.raises(ValueError, match="`token`") as caught:
            sj.connect(url, token="secret\r\nX: y")
    assert "secret" not in str(caught.value)
