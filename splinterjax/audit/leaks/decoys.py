"""Training decoys for a mixture fitted to a table, and testing whether they can be told apart."""

import jax
import numpy as np
from jax import Array

from splinterjax.audit.leaks.chance import label_test
from splinterjax.audit.leaks.classifier import classifier_test
from splinterjax.audit.leaks.report import Leak
from splinterjax.decoys import DecoyRun, fit_decoy
from splinterjax.published import modified_em
from splinterjax.published.compare import formulas
from splinterjax.stats.em.fit import fit_mixture
from splinterjax.stats.mixture import Mixture

_TAU = 0.05
_COMPONENTS = 4
_DRAWS = 2**13
_EM_DRAWS = 2**16
_LABEL_ROWS = 1024


def _titled(name: str, run: DecoyRun) -> str:
    return name if run.converged else f"{name} (uncertified)"


def decoy_leaks(
    key: Array, rows: np.ndarray, labels: np.ndarray | None
) -> tuple[list[Leak], np.ndarray]:
    """The classifier test of each trainer, and the label test. Also the modified EM's samples."""
    for_fit, for_training, for_draws = jax.random.split(key, 3)
    target = fit_mixture(for_fit, rows, _COMPONENTS).mixture
    rng = np.random.default_rng(np.asarray(jax.random.key_data(for_draws)))

    def draw(mixture: Mixture, count: int) -> np.ndarray:
        # JAX would take far longer to compile for each shape than NumPy takes to draw.
        return formulas.sample(formulas.to_numpy(mixture), rng, count)

    def told_apart(name: str, decoy: Mixture) -> Leak:
        test = classifier_test(real, draw(decoy, _DRAWS), confidence=0.998)
        # A certified decoy may still be told apart this often.
        score, broken = test.accuracy, test.low > (1 + _TAU) / 2
        return Leak(name, "server", "which draws are decoys", "accuracy", score, 0.5, broken)

    real, draws = draw(target, _DRAWS), draw(target, _EM_DRAWS).astype(rows.dtype)
    untrained = fit_decoy(for_training, target, tau=_TAU, max_steps=0)
    trained = fit_decoy(for_training, target, tau=_TAU)
    run = modified_em(
        for_training, target, rows, tau=_TAU, labels=labels, em_data=draws, max_steps=100
    )
    samples = np.asarray(run.state.samples)[np.asarray(run.mixture.weights).argmax()]
    leaks = [
        told_apart("Untrained decoys", untrained.mixture),
        told_apart(_titled("Decoys of fit_decoy", trained), trained.mixture),
        told_apart(_titled("Paper §6.3, modified EM", run), run.mixture),
    ]
    if labels is not None:
        test = label_test(samples[:_LABEL_ROWS], labels[:_LABEL_ROWS], permutations=999)
        leaks += Leak.of_labels(leaks[-1].scheme, "labels, from samples", test)
    return leaks, samples
