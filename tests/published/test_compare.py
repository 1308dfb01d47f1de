import jax
import numpy as np
import pytest

import splinterjax as sj
from splinterjax.published.compare import Comparison, Run
from splinterjax.published.compare.formulas import to_numpy
from splinterjax.published.compare.methods import run_powell
from splinterjax.published.compare.recipes import RECIPES


@pytest.fixture(scope="module")
def target():
    return sj.random_mixture(jax.random.key(0), 2, 2)


@pytest.mark.parametrize("recipe", RECIPES.values())
def test_both_forms_of_an_objective_agree_as_components_move(recipe, target, rng):
    decoy = to_numpy(sj.random_mixture(jax.random.key(1), 2, 4))
    divergence = recipe.in_numpy(to_numpy(target), decoy)
    for component in (3, 0):
        decoy.means[component] += 1
        decoy.covariances[component] *= 2
        decoy.weights[:] = rng.dirichlet(np.ones(4))
        compiled = float(recipe.compiled(target, sj.Mixture(*map(np.float32, decoy))))
        assert divergence(decoy, component) == pytest.approx(compiled, rel=1e-4)


def test_powell_stops_at_its_limit(target):
    run = run_powell(RECIPES["paper"], 0, target, False, tau=1e-3, seconds=0.1)
    assert run.hit_limit
    assert run.curve[-2][0] < 0.1 <= run.seconds
    assert run.distance < run.curve[0][1]


def test_the_table_marks_runs_that_hit_their_limit():
    times = {"slow": [20, 10, 30], "stuck": [9, 9, 30], "fast": [0.01, 0.01, 0.01]}
    runs = [
        Run(name, seed, seconds, 0.05, seconds == 30, 7, 0, [])
        for name, each in times.items()
        for seed, seconds in enumerate(each)
    ]
    options = {"tau": 0.05, "objective": "symmetric", "components": 8, "dim": 10, "seeds": 3}
    text = str(Comparison(options, {}, {"cores": 2, "cpu": "a CPU"}, tuple(runs)))
    assert [" ".join(line.split()) for line in text.splitlines()[-3:]] == [
        "slow 0.050 7 ≥ 20,000 (10,000 to 30,000) 1 1 of 3",
        "stuck 0.050 7 ≥ 9,000 (9,000 to 30,000) unknown 1 of 3",
        "fast 0.050 7 10 (10 to 10) ≥ 2,000 (1,000 to 3,000)",
    ]
