"""A retry is free only for the very reply that was paid for."""

import shutil

import jax
import numpy as np
import pytest

import splinterjax as sj
from benchmarks.faults.serving import Running
from splinterjax.service.server.state import State
from splinterjax.service.wire import encode

DIM = 3


def body(rng, info, operation):
    """Random words, as a client that follows no protocol might send them."""
    like = info.examples()[operation == "gradients"]
    return encode(jax.tree.map(lambda leaf: rng.integers(2**32, size=leaf.shape, dtype="u4"), like))


def free_replies(folder, seed, steps):
    """Take random steps, and count the free replies that had been paid for and that had not."""
    rng = np.random.default_rng(seed)
    records = sj.Records(rng.normal(size=(12, DIM)))
    options = {"budget": 10**6, "gradients": True, "passes": 1, "noise": 0.1 * (seed % 2)}
    running, live = sj.serve(records, folder / "0", **options), list(range(12))
    token = running.state.create_token("ada")
    paid, unchanged, known, unknown = {}, set(), 0, 0
    try:
        for turn in range(1, steps):
            step = rng.choice(["send", "resend", "change", "restart"], p=[0.2, 0.45, 0.25, 0.1])
            if step == "change":
                if rng.random() < 0.5 and len(live) > 6:
                    running.remove([live.pop(rng.integers(len(live))) for _ in range(3)])
                else:
                    live += running.add(rng.normal(size=(2, DIM)))
                unchanged.clear()
            elif step == "restart":
                # A copy that is made while the server runs is what a kill would leave.
                shutil.copytree(running.state.folder, folder / str(turn))
                running.stop()
                place = folder / str(turn) if rng.random() < 0.7 else running.state.folder
                running = sj.serve(records, place, **options)
            else:
                if step == "send" or not paid:
                    info = sj.connect(running.url, token=token).info
                    paid[body(rng, info, rng.choice(["scores", "gradients"]))] = set()
                sent = list(paid)[-1 if step == "send" else -1 - rng.integers(min(len(paid), 3))]
                server = Running(running.url, running.state, None, None)
                spent = server.spent(token)
                status, reply = server.post(token, sent)
                price = server.spent(token) - spent
                assert status == 200 or (status, price) == (409, 0)
                assert sent not in unchanged or (status, price) == (200, 0), "it was paid twice"
                if status == 200:
                    known += not price and reply in paid[sent]
                    unknown += not price and reply not in paid[sent]
                    paid[sent].add(reply)
                    unchanged.add(sent)
    finally:
        running.stop()
    return known, unknown


@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_gives_a_free_reply_that_was_not_paid_for(tmp_path, seed):
    known, unknown = free_replies(tmp_path, seed, steps=50)
    assert (known > 0, unknown) == (True, 0)


def test_a_ledger_that_knows_only_requests_is_caught(tmp_path, monkeypatch):
    charge = State.charge
    monkeypatch.setattr(State, "charge", lambda self, bill: charge(self, bill._replace(reply=b"")))
    assert free_replies(tmp_path, 0, steps=50)[1] > 0


def test_a_spent_token_gets_nothing_after_a_change_but_keeps_its_items(tmp_path, key):
    records = sj.Records(np.eye(DIM), ["a", "b", "c"])
    with sj.serve(records, tmp_path, budget=1, passes=1) as running:
        server = sj.connect(running.url, token=running.state.create_token("ada"))
        for _ in range(2):
            np.testing.assert_allclose(sj.inner_products(key, [1, 2, 3], server), [1, 2, 3], 1e-3)
            assert sj.retrieve(key, 1, server) == b"b"
        running.remove([0])
        with pytest.raises(PermissionError, match="the table has changed since"):
            sj.inner_products(key, [1, 2, 3], server)
        assert sj.retrieve(key, 1, server) == b"b"
