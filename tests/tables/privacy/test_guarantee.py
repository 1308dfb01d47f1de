"""Neighbouring tables must give releases that an observer can hardly tell apart."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import splinterjax as sj
from splinterjax.tables.columns import kinds
from splinterjax.tables.columns.readings import Vote
from splinterjax.tables.privacy.accountant import Accountant
from splinterjax.tables.privacy.curator import Curator
from tests.tables.surveying import survey

RUNS = 60
GENERATOR = np.random.default_rng(0)
ROWS = [
    f"{height:.3f};{town}".encode()
    for height, town in zip(
        GENERATOR.normal(1.7, 0.1, 1500), GENERATOR.choice(["Zürich", "Bern"], 1500), strict=True
    )
]


def shown_epsilon(first, second):
    """A lower confidence bound on ε, from how often an event happened for each table."""
    counts = np.array([sum(first), sum(second)])
    counts = np.stack([counts, RUNS - counts])
    least = np.nan_to_num(stats.beta.ppf(0.005, counts, RUNS - counts + 1))
    most = np.nan_to_num(stats.beta.ppf(0.995, counts + 1, RUNS - counts), nan=1)
    return np.log((least[:, ::-1] / most).max())


def events(found):
    """What an observer might look for."""
    height, town = (each.column for each in found.surveyed)
    _, upper, counts = height.pieces
    return [
        "Atlantis" in town.categories,
        "Zürich" in town.categories,
        "(other)" in town.categories,
        height.kind == "number",
        height.missing > 0,
        upper.max(initial=0) > 100,
        upper @ counts > 1.7 * counts.sum(),
        height.steps[0] == 0.001,
        found.plan.rows > 1500.5,
        any("Atlantis" in column.name for column in (height, town)),
    ]


def observed(path, rows, header):
    path.write_bytes(b"\n".join([b"height;town"] * (header is None) + rows))
    return np.array([events(survey(path, seed, header=header)) for seed in range(RUNS)]).T


def worst_epsilon(path, planted, header=None, without=None):
    without = observed(path, ROWS, header) if without is None else without
    return max(map(shown_epsilon, without, observed(path, [planted, *ROWS], header)))


@pytest.fixture(scope="module")
def unplanted(tmp_path_factory):
    return observed(tmp_path_factory.mktemp("rows") / "table.csv", ROWS, None)


@pytest.mark.parametrize(
    "planted",
    [b"1.700;Atlantis", b"1e30;Bern", b"tall;Bern", b"1.700;Z\xfcrich", b"1,75;Bern"],
    ids=["unique category", "huge number", "text among numbers", "stray byte", "decimal comma"],
)
def test_one_planted_row_shows_no_more_than_epsilon_allows(planted, unplanted, tmp_path):
    assert worst_epsilon(tmp_path / "table.csv", planted, without=unplanted) < 1


def test_with_no_header_the_first_row_is_as_private_as_any(tmp_path):
    assert worst_epsilon(tmp_path / "table.csv", b"tall;Atlantis", header=False) < 1


def leak_rare_values(patch):
    def search(self, purpose, counts, listed, deviation):
        return np.arange(len(counts)), counts * 1e3

    patch.setattr(Accountant, "search", search)


def leak_exact_counts(patch):
    patch.setattr(Accountant, "_noisy", lambda self, counts, deviation: counts * 1.0)


def leak_one_vote(patch):
    """As a reader does that lets one cell settle a column's type or its decimal mark."""

    def count_texts(self, column, judge, size, deviation):
        cells = self._columns[column]
        weights = np.where(np.isin(np.arange(size), [Vote.TEXT, Vote.COMMA_NUMBER]), 1e6, 1)
        return cells.count(judge(cells.texts), size) * weights

    patch.setattr(kinds.Curator, "count_texts", count_texts)


@pytest.mark.parametrize(
    ("leak", "planted"),
    [
        (leak_rare_values, b"1.700;Atlantis"),
        (leak_exact_counts, b"1e30;Bern"),
        (leak_one_vote, b"tall;Bern"),
        (leak_one_vote, b"1,75;Bern"),
    ],
)
def test_the_same_test_catches_a_fit_that_leaks(leak, planted, tmp_path, monkeypatch):
    leak(monkeypatch)
    assert worst_epsilon(tmp_path / "table.csv", planted) > 2


def test_the_same_test_catches_a_reader_that_takes_a_row_for_the_names(tmp_path):
    assert worst_epsilon(tmp_path / "table.csv", b"tall;Atlantis", header=True) > 2


def mixed_table(rng, rows):
    x = rng.normal(size=rows)
    return {
        "x": x.round(2).tolist(),
        "y": (x + rng.normal(size=rows)).round(2).tolist(),
        "kind": np.where(x > 0, "up", "down").tolist(),
        "day": np.datetime_as_string(rng.integers(18_262, 19_162, rows).astype("M8[D]")).tolist(),
    }


@pytest.mark.parametrize(
    "planted",
    [[0.5, 0.5, "up", "2021-01-01"], ["n/a", 1e30, "rare", "31/12/1999"], [None, "1,5", 7, 3]],
)
def test_one_row_moves_every_release_by_no_more_than_was_paid_for(planted, rng, key, monkeypatch):
    """The second fit is given the first one's answers, so it asks the same questions."""
    table, asked, answers = mixed_table(rng, 3000), [], []
    release, search, fit_target = Accountant.release, Accountant.search, Curator.fit_target

    def record(method, part):
        def recorded(self, *arguments, **options):
            asked.append((method, arguments))
            found = method(self, *arguments, **options)
            if len(answers) < len(asked) and not replayed:
                answers.append(found)
            return part(answers[(len(asked) - 1) % len(answers)]) if replayed else found

        return recorded

    replayed = False
    monkeypatch.setattr(Accountant, "release", record(release, np.copy))
    monkeypatch.setattr(Accountant, "search", record(search, lambda found: found))
    monkeypatch.setattr(Curator, "fit_target", record(fit_target, lambda found: found))
    monkeypatch.setattr(Accountant, "generator", lambda _: np.random.default_rng(0))
    monkeypatch.setattr("splinterjax.tables.stages._FINAL_STEPS", 2)
    sj.fit_table(key, table, epsilon=8.0)
    replayed = True
    larger = {name: [*table[name], cell] for name, cell in zip(table, planted, strict=True)}
    sj.fit_table(key, larger, epsilon=8.0)

    assert len(asked) == 2 * len(answers)
    assert {"the tables' misfits", "the count of rows"} <= {str(each[1][0]) for each in asked}
    for (method, before), (_, after) in zip(asked, asked[len(answers) :], strict=False):
        if method is not fit_target:
            change = after[1] - np.pad(
                before[1].ravel(), (0, after[1].size - before[1].size)
            ).reshape(after[1].shape)
            reach = before[3] if method is release and len(before) > 3 else 1
            assert abs(change).max() <= 1, before[0]
            assert np.count_nonzero(change) <= reach, before[0]


def test_the_order_in_which_texts_first_appear_is_not_released(key):
    table = pa.table({"town": ["York"] * 500 + ["Bath"] * 500})
    curator = Curator(key, table, "point", 1.0, 1e-6, 1, "")
    assert curator.common_texts(0, 10.0).values.tolist() == ["Bath", "York"]


def test_the_noise_is_new_for_any_other_table_or_option(key):
    def noise(cells, options=""):
        curator = Curator(key, pa.table({"a": cells}), "point", 1.0, 1e-6, 0, options)
        return curator.accountant.secret_bytes(16)

    others = [["a", "c"], ["b", "a"], ["a", "b", "b"], ["ab", None]]
    assert noise(["a", "b"]) == noise(["a", "b"])
    assert len({noise(["a", "b"]), noise(["a", "b"], "other"), *map(noise, others)}) == 6


def test_only_the_curator_reaches_the_rows():
    for file in Path(sj.__file__).with_name("tables").rglob("*.py"):
        assert (
            not re.search(r"curator\._|_Cells", file.read_text("utf-8")) or file.stem == "curator"
        )
