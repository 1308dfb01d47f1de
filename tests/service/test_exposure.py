"""These rules are applied to names alone. Nothing here opens a socket."""

import subprocess
import sys

import pytest

from splinterjax.service.client.transport import parse_url
from splinterjax.service.server.connections import tls_for


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "server.invalid", "localhost.invalid"])
def test_beyond_loopback_needs_tls_or_the_operators_word(host):
    with pytest.raises(ValueError, match=r"`tls_cert`.*`behind_proxy`"):
        tls_for(host, None, None, behind_proxy=False)
    assert tls_for(host, None, None, behind_proxy=True) is None


def test_a_bad_certificate_is_named(tmp_path):
    (pem := tmp_path / "certificate.pem").write_text("nonsense")
    with pytest.raises(ValueError, match="PEM certificate"):
        tls_for("127.0.0.1", pem, None, behind_proxy=False)
    with pytest.raises(ValueError, match="needs `tls_cert`"):
        tls_for("127.0.0.1", None, pem, behind_proxy=False)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://server.invalid", "Plain HTTP"),
        ("http://127.0.0.1.invalid", "Plain HTTP"),
        ("http://127.0.0.1@server.invalid", "no user"),
        ("https://server.invalid/?token=x", "no user, query"),
        ("localhost:8000", "must look like"),
    ],
)
def test_a_token_is_not_sent_in_the_open(url, cause):
    with pytest.raises(ValueError, match=cause):
        parse_url(url)


@pytest.mark.parametrize(
    "url", ["http://localhost:1", "http://[::1]:1", "https://server.invalid/a"]
)
def test_loopback_and_tls_are_accepted(url):
    assert parse_url(url).geturl() == url


def test_only_serving_needs_the_web_stack():
    script = """
import sys
import splinterjax.api
assert not {"aiohttp", "httpx"} & set(sys.modules)
sys.modules["aiohttp"] = None
import splinterjax.cli.query, splinterjax.cli.serve
"""
    subprocess.run([sys.executable, "-c", script], check=True)
