"""The vectors are those of RFC 9497, appendix A.1.1."""

import os
import subprocess
import sys

import pytest

from splinterjax.schemes.lookup import oprf

KEY = bytes.fromhex("5ebcea5ee37023ccb9fc2d2019f9d7737be85591ae8652ffa9ef0f4d37063b0e")
BLIND = bytes.fromhex("64d37aed22a27f5191de1c1d69fadb899d8862b58eb4220029e036ec4c1f6706")
VECTORS = [
    (
        "00",
        "609a0ae68c15a3cf6903766461307e5c8bb2f95e7e6550e1ffa2dc99e412803c",
        "7ec6578ae5120958eb2db1745758ff379e77cb64fe77b0b2d8cc917ea0869c7e",
        "527759c3d9366f277d8c6020418d96bb393ba2afb20ff90df23fb7708264e2f3"
        "ab9135e3bd69955851de4b1f9fe8a0973396719b7912ba9ee8aa7d0b5e24bcf6",
    ),
    (
        "5a" * 17,
        "da27ef466870f5f15296299850aa088629945a17d1f5b7f5ff043f76b3c06418",
        "b4cbf5a4f1eeda5a63ce7b77c7d23f461db3fcab0dd28e4e17cecb5c90d02c25",
        "f4a74c9c592497375e796aa837e907b1a045d34306a749db9f34221f7e750cb4"
        "f2a6413a6bf6fa5e19ba6348eb673934a722a7ede2e7621306d18951e7cf2c73",
    ),
]


def test_the_published_key():
    assert oprf.derive_key(b"\xa3" * 32, b"test key") == KEY


@pytest.mark.parametrize("vector", VECTORS)
def test_the_published_vectors(vector):
    message, blinded, evaluated, output = map(bytes.fromhex, vector)
    assert oprf.blind(BLIND, message) == blinded
    assert oprf.scalar_multiply(KEY, blinded) == evaluated
    assert oprf.finalize(BLIND, message, evaluated) == output == oprf.evaluate(KEY, message)


@pytest.mark.parametrize("element", [bytes(32), b"\xff" * 32, b"\x01" + bytes(31)])
def test_the_identity_and_invalid_points_are_refused(element):
    with pytest.raises(ValueError, match="ristretto255"):
        oprf.scalar_multiply(KEY, element)


def test_threads_keep_the_order():
    numbers = [n.to_bytes(2) for n in range(2000)]
    assert oprf.in_parallel(lambda a, b: a + b, numbers, numbers) == [2 * n for n in numbers]


def test_worker_processes_give_the_same_outputs_in_order(monkeypatch):
    monkeypatch.setattr(oprf, "_PROCESS_LENGTH", 2)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    messages = [bytes([number, 10]) for number in range(11)]
    assert oprf.evaluate_all(KEY, messages) == [oprf.evaluate(KEY, each) for each in messages]


def test_loading_libsodium_leaves_no_file_behind(tmp_path):
    program = "from splinterjax.schemes.lookup import oprf; oprf.scalar_from(bytes(64))"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert list(tmp_path.iterdir()) == []
