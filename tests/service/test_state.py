import inspect
import re
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from splinterjax.service.server.state import Account, Bill, State


def bill(token, request, slots, usual, account="queries", reply=b"reply"):
    return Bill(token, request, account, slots, usual, reply)


@pytest.fixture
def state(tmp_path):
    return State(tmp_path / "state")


def test_the_folder_is_private_and_holds_no_token(state, tmp_path):
    token = state.create_token("ada")
    assert state.find_token(token).name == "ada"
    assert state.find_token(token[:-1]) is None
    for path in [tmp_path / "state", *(tmp_path / "state").iterdir()]:
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        assert path.is_dir() or token[3:].encode() not in path.read_bytes()


def test_each_folder_keeps_a_key_of_its_own(state, tmp_path):
    assert State(tmp_path / "state").derive("x") == state.derive("x")
    assert State(tmp_path / "other").derive("x") != state.derive("x")


def test_a_request_is_charged_once_for_each_token(state):
    ada, alan = (state.find_token(state.create_token(name)) for name in ("ada", "alan"))
    assert [state.charge(bill(token, b"x", 3, 3)) for token in (ada, ada, alan)] == [3, 0, 3]
    with pytest.raises(PermissionError, match="0 slots left"):
        state.charge(bill(ada, b"y", 1, 3))
    assert [state.account(token, "queries").spent for token in state.tokens()] == [3, 3]


def test_each_reply_to_one_request_is_charged_once(state):
    ada = state.find_token(state.create_token("ada"))
    replies = b"first", b"second", b"first", b"second"
    assert [state.charge(bill(ada, b"x", 2, 4, reply=each)) for each in replies] == [2, 2, 0, 0]
    assert state.price(bill(ada, b"x", 2, 4, reply=None)) == 0
    with pytest.raises(PermissionError, match="changed since"):
        state.charge(bill(ada, b"x", 2, 4, reply=b"third"))


def test_no_statement_needs_a_later_sqlite_than_3_34():
    for path in Path(inspect.getfile(State)).parent.rglob("*.py"):
        code = re.sub("#.*", "", path.read_text(encoding="utf-8"))
        assert not re.search("DROP COLUMN|RETURNING|STRICT|MATERIALIZED|->>", code), path


def test_revoking_stops_a_request_under_way_and_frees_the_name(state):
    text = state.create_token("ada")
    token = state.find_token(text)
    with pytest.raises(ValueError, match="exists"):
        state.create_token("ada")
    state.revoke_token("ada")
    assert state.find_token(text) is None
    with pytest.raises(PermissionError, match="revoked"):
        state.charge(bill(token, b"x", 1, 5))
    assert state.account(state.find_token(state.create_token("ada")), "queries").spent == 0


def test_separate_connections_never_overspend(state, tmp_path):
    token = state.find_token(state.create_token("ada"))

    def spend(number):
        try:
            return State(tmp_path / "state").charge(bill(token, bytes([number // 2]), 3, 50))
        except PermissionError:
            return 0

    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(spend, range(64))) == state.account(token, "queries").spent == 48


@pytest.mark.parametrize("name", ["", "two words", "line\n", "[red]", "x" * 65])
def test_a_name_cannot_forge_a_log_line(state, name):
    with pytest.raises(ValueError, match="name"):
        state.create_token(name)


def test_a_damaged_file_is_an_error_and_not_a_fresh_budget(tmp_path):
    (tmp_path / "state.sqlite").write_bytes(b"not a database, but long enough to have a header")
    with pytest.raises(OSError, match="Cannot use"):
        State(tmp_path)


def test_a_state_from_a_later_version_is_refused(tmp_path):
    State(tmp_path).execute("PRAGMA user_version = 4")
    with pytest.raises(OSError, match="later version"):
        State(tmp_path)


def test_each_token_and_account_has_its_own_budget_and_top_ups(state):
    ada, alan = (state.find_token(state.create_token(*given)) for given in [("ada", 1), ("alan",)])
    state.charge(bill(ada, b"x", 4, 5, "items"))
    state.top_up("ada", queries=2)
    left = [
        state.account(each, name).left(5) for each in (ada, alan) for name in ("queries", "items")
    ]
    assert left == [3, 1, 5, 5]
    with pytest.raises(PermissionError, match="for items has 1 slots left"):
        state.charge(bill(ada, b"y", 2, 5, "items"))
    with pytest.raises(ValueError, match="whole number"):
        state.top_up("ada", 1, -1)
    assert state.account(ada, "queries").extra == 2


def test_many_can_make_one_folder_at_once(tmp_path):
    together = threading.Barrier(8)

    def make(number):
        together.wait()
        return State(tmp_path / str(number // 8)).derive("x")

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(make, range(40)))) == 5


def test_format_1_keeps_its_key_its_tokens_and_what_they_have_spent(tmp_path):
    """Release 0.2.0 made the folder. Ada paid 7 slots for b"paid"; Alan paid 2, and was revoked."""
    shutil.copytree(Path(__file__).with_name("format_1"), folder := tmp_path / "state")
    key = bytes.fromhex("761e9ba2dffb8c80082398bc42833db37b84aa2847d6cb0890138a12d88a894b")
    for state in (State(folder), State(folder)):
        assert state.execute("SELECT key FROM server") == [(key,)]
        ada = state.find_token("sj_a3pUckWcTEPlI0So5bU4q0b9oKdKYtPOxj8q1rqWjSI")
        assert [(each.name, each.revoked) for each in state.tokens()] == [("ada", 0), ("alan", 1)]
        assert state.account(ada, "queries") == state.account(ada, "items") == Account(7, None, 0)
        assert state.price(bill(ada, b"paid", 7, 100)) == 7
