"""Training decoys for a mixture fitted to a table, and testing whether they can be told apart."""

import jax
import numpy as np
from jax import Array

from splinterjax.audit.leaks.chance import label_test
from splinterjax.audit.leaks.classifier import classifier_test
from splinterjax.audit.leaks.leak import Leak
from splinterjax.decoys import DecoyRun, fit_decoy, init_decoy
from splinterjax.published import modified_em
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
    for_fit, for_training, for_em, for_real, for_decoys = jax.random.split(key, 5)
    target = fit_mixture(for_fit, rows, _COMPONENTS).mixture
    real = target.sample(for_real, _DRAWS)

    def told_apart(name: str, decoy: Mixture) -> Leak:
        test = classifier_test(real, decoy.sample(for_decoys, _DRAWS), confidence=0.998)
        # A certified decoy may still be told apart this often.
        found = test.accuracy, 0.5, test.low > (1 + _TAU) / 2
        return Leak(name, "server", "which draws are decoys", "accuracy", *found)

    draws = target.sample(for_em, _EM_DRAWS)
    run = modified_em(
        for_training, target, rows, tau=_TAU, labels=labels, em_data=draws, max_steps=100
    )
    samples = np.asarray(run.state.samples[run.mixture.weights.argmax()])
    trained = fit_decoy(for_training, target, tau=_TAU)
    leaks = [
        told_apart("Untrained decoys", init_decoy(for_training, target).mixture),
        told_apart(_titled("Decoys of fit_decoy", trained), trained.mixture),
        told_apart(_titled("Paper §6.3, modified EM", run), run.mixture),
    ]
    if labels is not None:
        test = label_test(samples[:_LABEL_ROWS], labels[:_LABEL_ROWS], permutations=999)
        leaks += Leak.of_labels(leaks[-1].scheme, "labels, from samples", test)
    return leaks, samples
