"""Each task from files, against a public server with TLS that takes one query at a time."""

import json
import subprocess

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import splinterjax as sj
from benchmarks.faults.serving import running
from splinterjax.cli.app import create_app
from splinterjax.service.client.remote import RemoteServer

RECORDS = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)
QUERIES = np.random.default_rng(2).normal(size=(3, 3))
SCORES = QUERIES @ RECORDS.T
ITEMS = ["plain", "", "[red]café", "tab\tand \x1b[2J"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    np.savetxt(folder / "records.csv", RECORDS, delimiter=",", header="a,b,c", comments="")
    np.save(folder / "queries.npy", QUERIES)
    np.save(folder / "one.npy", QUERIES[0])
    (folder / "items.txt").write_bytes("\r\n".join(ITEMS).encode("utf-8-sig"))
    np.save(folder / "set.npy", [7, 11])
    openssl = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    )
    subprocess.run(openssl.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    holds = "--items", folder / "items.txt", "--set", folder / "set.npy", "--inverter"
    tls = "--tls-cert", folder / "certificate.pem", "--tls-key", folder / "key.pem"
    options = *holds, *tls, "--public", "--max-batch", 1
    with running(folder, folder / "records.csv", *options) as started:
        yield started.url, started.state.create_token("ada")
    # A client's idle TLS connection is still open, and must not hold up the stop.
    assert (started.process.returncode, "timeout" in started.log.read_text()) == (0, False)


@pytest.fixture
def run(server, folder, monkeypatch):
    url, token = server
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    monkeypatch.setenv("SPLINTERJAX_TOKEN", token)

    def invoke(line):
        task, *rest = line.split()
        command = ["query", task, url, *rest, "--ca-file", "certificate.pem"]
        result = CliRunner().invoke(create_app("query"), command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


def test_scores_in_each_format(run):
    assert run("scores queries.npy -o out.npy") == run("scores queries.npy -o out.json") == ""
    with open("out.json") as saved:
        forms = [np.load("out.npy"), json.load(saved)]
    forms.append(json.loads(run("scores queries.npy --json")))
    forms.append(np.loadtxt(run("scores queries.npy").splitlines()))
    np.testing.assert_allclose(forms, [SCORES] * 4, atol=1e-4)


def test_nearest_fetches_items_as_they_are_but_prints_them_safely(run):
    order = np.argsort(-SCORES[0])
    run("nearest one.npy -k 4 --fetch -o out.npy")
    saved = np.load("out.npy")
    assert saved["index"].tolist() == [order.tolist()]
    assert saved["item"].tolist() == [[ITEMS[index] for index in order]]
    header, *rows = (line.split("\t") for line in run("nearest one.npy -k 4 --fetch").splitlines())
    assert header == ["query", "index", "score", "tie", "item"]
    assert {row[1]: row[4] for row in rows} == dict(
        zip("0123", ["plain", "", "[red]café", r"tab\tand \x1b[2J"], strict=True)
    )


def test_retrieve_and_contains(run, folder):
    (folder / "indices.txt").write_text("3\n1\n0\n")
    assert json.loads(run("retrieve indices.txt --json")) == [ITEMS[3], "", "plain"]
    np.save("asked.npy", [11.0, 8.0, 7.0])
    assert run("contains asked.npy") == "true\nfalse\ntrue\n"


def test_text_matrices_keep_float64_digits(run, folder):
    np.savetxt("matrix.csv", QUERIES, delimiter=",")
    (folder / "rhs.csv").write_text("1\n2\n3\n")
    inverse = json.loads(run("inverse matrix.csv --json"))
    np.testing.assert_allclose(inverse, np.linalg.inv(QUERIES), atol=1e-12)
    solution = json.loads(run("solve matrix.csv rhs.csv --json"))
    np.testing.assert_allclose(solution, np.linalg.solve(QUERIES, [1, 2, 3]), atol=1e-12)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("scores queries.npy -o out.csv", "must end in"),
        ("scores queries.npy -o missing/out.npy", "Cannot write"),
        ("scores set.npy", "have 1 columns, and the server's records have 3"),
        ("scores queries.npy --fetch", "belong to"),
        ("solve queries.npy", "two files"),
        ("retrieve one.npy", "whole number from 0 up"),
        ("contains key.pem queries.npy", "take one"),
    ],
)
def test_bad_input_is_named(run, line, cause):
    with pytest.raises((ValueError, OSError), match=cause):
        run(line)


def test_a_job_that_the_budget_cannot_finish_is_not_begun(run, monkeypatch):
    monkeypatch.setattr(RemoteServer, "remaining", lambda self, account: 5)
    with pytest.raises(PermissionError, match="needs 6 slots for items"):
        run("nearest queries.npy -k 2 --fetch")


def test_an_unknown_certificate_is_refused(server, folder):
    with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        sj.connect(*server)
    with pytest.raises(OSError, match=r"PEM certificate from .*items\.txt"):
        sj.connect(*server, ca_file=folder / "items.txt")


def test_a_public_server_answers_statistical_splinters_with_their_gradient(server, folder, key):
    remote = sj.connect(*server, ca_file=folder / "certificate.pem")
    scheme = sj.Statistical(sj.Mixture.from_moments([1.0], [np.zeros(3)], [np.eye(3)]))

    def total(queries):
        return sj.inner_products(key, queries, remote, scheme).sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(QUERIES)
    np.testing.assert_allclose(value, SCORES.sum(), atol=1e-4)
    np.testing.assert_allclose(gradient, [RECORDS.sum(axis=0)] * 3, atol=1e-4)
    assert remote.remaining() is None
