import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from splinterjax.service.state import State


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
    assert State(tmp_path / "state").server_key() == state.server_key()
    assert State(tmp_path / "other").server_key() != state.server_key()


def test_a_request_is_charged_once_for_each_token(state):
    ada, alan = (state.find_token(state.create_token(name)) for name in ("ada", "alan"))
    assert [state.charge(token, b"x", 3, 3) for token in (ada, ada, alan)] == [3, 0, 3]
    with pytest.raises(PermissionError, match="0 of 3 slots left"):
        state.charge(ada, b"y", 1, 3)
    assert [token.spent for token in state.tokens()] == [3, 3]


def test_revoking_stops_a_request_under_way_and_frees_the_name(state):
    text = state.create_token("ada")
    token = state.find_token(text)
    with pytest.raises(ValueError, match="exists"):
        state.create_token("ada")
    state.revoke_token("ada")
    assert state.find_token(text) is None
    with pytest.raises(PermissionError, match="revoked"):
        state.charge(token, b"x", 1, 5)
    assert state.find_token(state.create_token("ada")).spent == 0


def test_separate_connections_never_overspend(state, tmp_path):
    token = state.find_token(state.create_token("ada"))

    def spend(number):
        try:
            return State(tmp_path / "state").charge(token, bytes([number // 2]), 3, 50)
        except PermissionError:
            return 0

    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(spend, range(64))) == state.tokens()[0].spent == 48


@pytest.mark.parametrize("name", ["", "two words", "line\n", "[red]", "x" * 65])
def test_a_name_cannot_forge_a_log_line(state, name):
    with pytest.raises(ValueError, match="name"):
        state.create_token(name)


def test_a_damaged_file_is_an_error_and_not_a_fresh_budget(tmp_path):
    (tmp_path / "state.sqlite").write_bytes(b"not a database, but long enough to have a header")
    with pytest.raises(OSError, match="Cannot use"):
        State(tmp_path)


def test_a_state_from_a_later_version_is_refused(tmp_path):
    State(tmp_path)._sql.execute("PRAGMA user_version = 2")
    with pytest.raises(OSError, match="later version"):
        State(tmp_path)
