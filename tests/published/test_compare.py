from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.published.compare import Comparison, Timing, baselines, formulas, gradients, powell
from splinterjax.published.compare.formulas import to_numpy
from splinterjax.published.compare.methods import run_baseline
from tests.mixtures import moments

TARGET, OTHER = (formulas.Mixture64(*moments(np.random.default_rng(k), k, 2)) for k in (2, 4))
ROWS = formulas.sample(TARGET, np.random.default_rng(0), 3000)
DCOV = partial(sj.kl_surrogate, kind="dcov")
WITH_GRADIENTS = {
    sj.kl_coupled: gradients.kl_coupled(TARGET),
    sj.kl_symmetric: gradients.kl_symmetric(TARGET),
    lambda f, g: DCOV(f, g) - 100 * g.log_prob(ROWS).mean(): (
        gradients.surrogate_and_em(TARGET, ROWS)
    ),
}


def as_mixture(moments):
    return sj.Mixture(*map(jnp.float32, moments))


def true_distance(decoy):
    return formulas.total_variation(TARGET, decoy, np.random.default_rng(5))


@pytest.mark.parametrize(
    ("in_numpy", "ours"),
    [
        (powell.kl_coupled, sj.kl_coupled),
        (powell.kl_symmetric, sj.kl_symmetric),
        (powell.kl_surrogate, DCOV),
    ],
)
def test_powells_objectives_agree_with_ours_as_components_move(in_numpy, ours, rng):
    decoy = to_numpy(OTHER)
    divergence = in_numpy(TARGET, decoy)
    for component in (3, 0):
        decoy.means[component] += 1
        decoy.covariances[component] *= 2
        decoy.weights[:] = rng.dirichlet(np.ones(4))
        expected = float(ours(as_mixture(TARGET), as_mixture(decoy)))
        assert divergence(decoy, component) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("ours", "by_hand"), WITH_GRADIENTS.items())
def test_the_gradients_by_hand_are_exact(ours, by_hand, rng):
    value, slopes = by_hand(OTHER)
    assert value == pytest.approx(float(ours(as_mixture(TARGET), as_mixture(OTHER))), rel=1e-4)
    for field in range(3):
        way = [np.zeros_like(leaf) for leaf in OTHER]
        way[field] = rng.standard_normal(way[field].shape)
        way[2] = way[2] + way[2].mT

        def moved(by, way=way):
            weights = OTHER.weights * np.exp(by * way[0])
            rest = OTHER.means + by * way[1], OTHER.covariances + by * way[2]
            return by_hand(formulas.Mixture64(weights, *rest))[0]

        slope = np.vdot(slopes[field], way[field])
        assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    "train",
    [
        partial(baselines.lbfgs, gradients.kl_coupled(TARGET)),
        partial(baselines.match_moments, TARGET),
        partial(baselines.plain_em, ROWS),
    ],
)
def test_a_baseline_stops_at_a_decoy_that_is_truly_close(train):
    seen = []

    def watched(start, visit):
        train(start, lambda decoy: (seen.append(decoy), visit(decoy)))

    certified, _, distance = run_baseline(watched, TARGET, OTHER, tau=0.07, limit=60)
    assert certified == 1
    assert true_distance(seen[-1]) < 0.07 < true_distance(OTHER)
    assert distance == pytest.approx(true_distance(seen[-1]), abs=0.005)


def test_a_jittered_copy_is_close_but_no_copy(rng):
    assert 0.005 < true_distance(baselines.jittered_copy(TARGET, 0.05, rng)) < 0.05


def test_the_certificate_in_numpy_is_as_tight_as_ours(rng):
    copy = baselines.jittered_copy(TARGET, 0.05, rng)
    ours = sj.total_variation(jax.random.key(0), as_mixture(TARGET), as_mixture(copy), draws=2048)
    assert formulas.bound_from_draws(TARGET, copy, rng, 2048) == pytest.approx(
        float(ours.bound), rel=0.1
    )


def test_powell_stops_at_its_limit():
    train = partial(powell.modified_em, powell.kl_surrogate(TARGET, OTHER), ROWS)
    certified, seconds, distance = run_baseline(train, TARGET, OTHER, tau=1e-3, limit=0.2)
    assert (certified, seconds >= 0.2) == (0, True)
    assert distance < true_distance(OTHER)


def test_the_table_counts_failures_and_compilation():
    rows = {
        "Powell": [(1, 1, 2.0), (1, 0, 10.0)],
        "Stuck": [(1, 0, 0.5)] * 2,
        "L-BFGS": [(1, 1, 0.012)] * 2,
        "Copy": [(1, 1, 1e-4)] * 2,
        "fit_decoy": [(1, 1, 0.004)] * 2,
        "fit_decoy, 64 at once": [(64, 64, 0.128)] * 2,
    }
    runs = [
        Timing("A problem", name, seed, *each, 0.02, 3.0 * ("fit" in name and not seed))
        for name, seeds in rows.items()
        for seed, each in enumerate(seeds)
    ]
    options = {"tau": 0.05, "components": 8, "dim": 10, "seeds": 2}
    text = str(Comparison(options, {}, {"cores": 2, "cpu": "a CPU"}, tuple(runs)))
    assert [" ".join(line.split()) for line in text.splitlines()[-6:]] == [
        "Powell 1 of 2 0.020 12 s 1",
        "Stuck 0 of 2 0.020 none in 1 s at most 7",
        "L-BFGS 2 of 2 0.020 12 ms 300",
        "Copy 2 of 2 0.020 0.1 ms never",
        "fit_decoy 2 of 2 0.020 4 ms 3 s",
        "fit_decoy, 64 at once 128 of 128 0.020 2 ms 3 s",
    ]
