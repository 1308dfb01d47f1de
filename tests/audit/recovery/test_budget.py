import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

import splinterjax as sj
from benchmarks.accuracy.recovery import sparse_records
from splinterjax.audit import audit_budget
from splinterjax.audit.recovery import Attempt
from splinterjax.audit.recovery.budget import _until_recovered

SHAPE = (50, 40)


def queries(findings):
    return {finding.method: finding.queries for finding in findings}


def test_dense_real_records_fall_to_one_query_a_column(rng):
    records = rng.normal(size=SHAPE)
    report = audit_budget(records)
    assert report.grid is None
    for best in (report.plain_cheapest, report.lattice_cheapest):
        assert (best.method, best.queries) == ("least squares", 40)
        np.testing.assert_allclose(best.attempts[-1].records, records, atol=1e-3)
        errors = [attempt.error for attempt in best.attempts]
        assert errors == sorted(errors, reverse=True)
    assert report.paper_bound == pytest.approx(2 * 2000 * np.log(2000))


def test_coarse_records_pack_many_columns_into_a_lattice_score(rng):
    report = audit_budget(rng.integers(2, size=SHAPE))
    assert queries(report.lattice)["packing"] <= 3
    assert report.content_bytes == pytest.approx(2000 / 8, abs=1)
    digits = load_digits().data[:50, :40]
    best = audit_budget(digits / 16).lattice_cheapest
    assert best.queries <= 14
    np.testing.assert_array_equal(best.attempts[-1].records, digits / 16)


def test_reply_bytes_are_those_of_a_real_reply(rng, key):
    records = rng.normal(size=(12_000, 4))
    report, database = audit_budget(records), sj.Database.from_records(records)
    splinters = jax.eval_shape(lambda: sj.splint(key, records[0], database.info)[0])
    reply = jax.eval_shape(sj.respond, key, database, splinters)
    assert report.reply_bytes == sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(reply))
    assert "gave 10,000 records" in str(report)


def test_noise_slows_a_client_only_under_a_cap(rng):
    records = rng.normal(size=SHAPE)
    free, capped, loose = (audit_budget(records, noise=0.2, cap=cap) for cap in (None, 1, 1000))
    assert free.plain_cheapest.queries == loose.plain_cheapest.queries == 40
    # Least squares errs by noise / √queries in each entry, and lattice noise grows with ‖query‖.
    assert 400 < capped.plain_cheapest.queries < 1600
    assert 16_000 < capped.lattice_cheapest.queries < 64_000


@pytest.mark.parametrize("needed", range(1, 12))
def test_passing_over_efforts_still_finds_the_cheapest(needed):
    def run(effort):
        return Attempt(effort, failure=None if effort >= needed else "too few")

    *failed, last = _until_recovered(run, list(range(1, 11)), stride=4)
    assert (last.queries, last.recovered) == (min(needed, 10), needed <= 10)
    assert not any(attempt.recovered for attempt in failed)


def test_failure_is_never_called_safety(rng):
    report = audit_budget(rng.normal(size=SHAPE), noise=10, cap=1, max_queries=200)
    assert report.plain_cheapest is report.lattice_cheapest is None
    assert all(a.queries <= 200 for f in report.plain + report.lattice for a in f.attempts)
    assert "UNSAFE" not in str(report)
    assert str(report).count("safe") == str(report).count("not shown to be safe") == 1
    assert len(report.plot().axes) == 2


def test_shuffling_costs_the_client_one_query(rng):
    report = audit_budget(rng.normal(size=SHAPE), mode="shuffled", cap=1)
    assert (report.plain_cheapest.method, report.plain_cheapest.queries) == ("Fourier rows", 41)


def test_the_joint_fit_beats_the_published_methods(rng):
    report = audit_budget(sparse_records(rng, 2, 100), mode="mixture", noise=0.5, cap=1)
    found = queries(report.plain)
    assert found["joint fit"] < found["sum alignment"] < found["Algorithm 2"]
    assert report.plain_cheapest.method == "joint fit"
    assert "Algorithm 3    not tried: queries are capped" in str(report)
    labels = report.plot().axes[0].get_legend_handles_labels()[1]
    assert {"joint fit", "the paper's bound"} <= set(labels)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 8193), {}, "at most 8,192 columns"),
        ((20_000, 501), {"mode": "mixture"}, "Only mode 'labelled'"),
        (SHAPE, {"mode": "mixed"}, "`mode`"),
        (SHAPE, {"tolerance": 1}, "`tolerance`"),
        (SHAPE, {"max_queries": 0}, "`max_queries`"),
    ],
)
def test_bad_options_are_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        audit_budget(np.ones(shape, np.int8), **options)
