"""Jobs whose table changes under them, and what a dishonest server learns from their traffic."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import splinterjax as sj
from splinterjax.schemes.messages import ContentError
from splinterjax.service.client import jobs
from splinterjax.service.client.transport import Transport

RECORDS = np.float32([[4, 0, 0], [0, 3, 0], [0, 0, 2], [0, 0, 2]])
TEXTS = ["a", "b", "c", "d"]


@pytest.fixture(autouse=True)
def _jobs_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def connect(running):
    name = f"user{len(running.state.tokens())}"
    return sj.connect(running.url, token=running.state.create_token(name))


def run(*arguments, **options):
    with sj.run_job(*arguments, **options) as result:
        return result


def watch(monkeypatch, lose=None):
    """The sizes of the bodies that are posted. The reply to number `lose` never arrives."""
    sizes, usual = [], Transport.exchange

    def exchange(self, path, most, collection="", headers=None, body=None):
        reply = usual(self, path, most, collection, headers, body)
        if body is not None:
            sizes.append(len(body))
            if len(sizes) == lose:
                raise TimeoutError
        return reply

    monkeypatch.setattr(Transport, "exchange", exchange)
    return sizes


def test_ties_are_marked_and_missing_neighbours_are_fetched_like_others(tmp_path):
    with sj.serve(sj.Records(RECORDS, TEXTS), tmp_path / "state", budget=9, passes=1) as running:
        running.remove([0])
        found = run(server := connect(running), "nearest", [[0, 2, 1]], k=4, fetch=True)
        assert found["tie"][0, :3].tolist() == [False, True, True]
        assert (found["index"][0, 3], server.remaining("items")) == (-1, 5)
        assert found["item"][0].tolist() in (["b", "c", "d", None], ["b", "d", "c", None])


def test_a_job_goes_on_after_its_table_gains_a_pass(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    records = rng.normal(size=(20, 128))
    queries, options = records[:9], {"budget": 99, "metric": "l2", "max_batch": 3}
    with sj.serve(sj.Records(records), tmp_path / "state", **options) as running:
        server, _ = connect(running), watch(monkeypatch, lose=2)
        assert server.info.passes == 1
        with pytest.raises(TimeoutError):
            run(server, "nearest", queries, k=1)
        running.add(rng.normal(size=(30, 128)) + 1000)
        assert run(server, "nearest", queries, k=1)["index"][:, 0].tolist() == list(range(9))
        # The first batch is kept. The second was paid for once at each price.
        assert (passes := server.info.passes) > 1
        assert server.remaining() == 99 - 6 - 6 * passes


def spoil(monkeypatch, index):
    """As if the server had spoiled one item, which only a client that wants it can notice."""

    def retrieve(key, indices, server):
        items = sj.retrieve(key, indices, server)
        if index in indices:
            raise spoil.error("An item fails its check.")
        return items

    monkeypatch.setattr(jobs, "retrieve", retrieve)


@pytest.mark.parametrize(("error", "leaks"), [(ContentError, False), (ValueError, True)])
def test_a_spoiled_item_does_not_show_which_batch_wanted_it(tmp_path, monkeypatch, error, leaks):
    """A plain `ValueError` ends the job where it is raised, which gives the batch away."""
    seen, spoil.error = set(), error
    with sj.serve(sj.Records(items=TEXTS), tmp_path / "state", budget=999, max_batch=1) as running:
        spoil(monkeypatch, 3)
        for place in (0, 40, 80):
            indices, server = np.where(np.arange(96) == place, 3, 0), connect(running)
            with monkeypatch.context() as patch:
                sizes = watch(patch)
                for _ in range(2):
                    with pytest.raises(ValueError, match="fails its check"):
                        run(server, "retrieve", indices)
                    sizes.append(None)
            seen.add(tuple(sizes))
            assert leaks or server.remaining("items") == 999 - 96
    assert len(seen) == (3 if leaks else 1)


def test_an_index_past_the_servers_count_changes_no_traffic(tmp_path, monkeypatch):
    with sj.serve(sj.Records(items=TEXTS), tmp_path / "state", budget=9) as running:
        server, sizes = connect(running), watch(monkeypatch)
        assert run(server, "retrieve", [3, -1]).tolist() == ["d", None]
        with pytest.raises(ContentError, match="range"):
            run(server, "retrieve", [0, 4])
        assert sizes[:2] == sizes[2:]


def test_a_server_cannot_withdraw_indices(tmp_path):
    """Or it could learn, from a fetch that is given up, that a high index was wanted."""
    records, state = sj.Records(items=TEXTS), tmp_path / "state"
    with sj.serve(records, state, budget=9) as running:
        server = connect(running)
        shutil.copytree(state, tmp_path / "earlier")
        running.add(items=["e"])
        assert server.info.count == 5
    port = int(running.url.rpartition(":")[2])
    with (
        sj.serve(records, tmp_path / "earlier", budget=9, port=port),
        pytest.raises(ValueError, match="Connect again"),
    ):
        sj.retrieve(sj.secret_key(), 0, server)


def test_a_job_of_release_0_3_keeps_its_finished_batches(tmp_path):
    """That release was stopped after the first of these queries, on the folder of format 2."""
    here, token = Path(__file__).parent, "sj_rKiktpPIPOl_ODsYXCVzk-Q_j5Iv-4FbQEb-K-G7moI"
    shutil.copytree(here / "job_1", tmp_path / "splinterjax")
    state = shutil.copytree(here / "format_2", tmp_path / "state")
    with sj.serve(None, state, resume=True, budget=20) as running:
        server = sj.connect(running.url, token=token)
        before = server.remaining()
        found = run(server, "nearest", np.float64([[0, 0, 1], [5, 0, 0]]), k=1, fetch=True)
        assert found["id"].tolist() == [["up"], ["far"]]
        assert before - server.remaining() == server.info.passes
