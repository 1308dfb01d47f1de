"""Fitting a target of which no component rests on a handful of rows."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import numpy as np

from splinterjax.cli.costs import Size
from splinterjax.cli.progress import progress
from splinterjax.cli.run_folder import RunFolder, mixture_of, moments_of
from splinterjax.stats.em import fit_mixture
from splinterjax.stats.mixture import Mixture

LEAST_ROWS = 10  # behind each component, as is usual for a cell of published statistics
_EM_STEPS = 100
_FRESH_ROUNDS = 4  # fits from a new start, after which small components are dropped instead
_OUTLIER_ROUNDS = 10
_MOST_LEFT_OUT = 0.01  # as a share of the rows, for being in small components
_BLOCK_CELLS = 2**21


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Slices of a table that are small enough to copy."""
    length = max(1, _BLOCK_CELLS // width)
    return (slice(start, start + length) for start in range(0, rows, length))


@jax.jit
def responsibilities(mixture: Mixture, rows: np.ndarray) -> jax.Array:
    """Each component's share in each row."""
    apart = jax.tree.map(lambda leaf: leaf[:, None], mixture)
    return jax.nn.softmax(jax.vmap(lambda one: one.log_prob(rows))(apart).T)


def _owners(mixture: Mixture, rows: np.ndarray, covariance: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's likeliest component, and its largest squared distance from that in one column."""
    means, variances = np.asarray(mixture.means), np.asarray(mixture.covariances)
    variances = variances if variances.ndim == 2 else np.diagonal(variances, axis1=1, axis2=2)
    owners, squares = np.empty(len(rows), int), np.empty(len(rows))
    for block in blocks(len(rows), mixture.dim + mixture.components):
        owner = owners[block] = np.asarray(responsibilities(mixture, rows[block])).argmax(axis=1)
        scaled = (rows[block] - means[owner]) ** 2 / variances[owner]
        squares[block] = scaled.mean(axis=1) if covariance == "spherical" else scaled.max(axis=1)
    return owners, squares


def _only(mixture: Mixture, wanted: np.ndarray) -> Mixture:
    moments = {name: np.asarray(values)[wanted] for name, values in moments_of(mixture).items()}
    return mixture_of(moments | {"weights": moments["weights"] / moments["weights"].sum()})


@dataclasses.dataclass
class Fitter:
    """Runs EM with checkpoints. A resumed run makes the same calls, and finds their results."""

    key: jax.Array
    folder: RunFolder
    covariance: str
    _calls: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def size(self, components: int, dim: int) -> Size:
        """The shape of such a fit."""
        return Size(components, dim, self.covariance in ("diag", "spherical"))

    def _em(self, rows: np.ndarray, used: np.ndarray, count: int, init: Mixture | None) -> Mixture:
        call = next(self._calls)
        kept = self.folder.kept("fit", call)
        leg = self.size(count, rows.shape[1]).em_steps(len(rows))
        done = int(kept["steps"]) if kept else 0
        with progress(f"Fitting {count} components, step", _EM_STEPS, done) as report:
            while done < _EM_STEPS:
                start = mixture_of(kept) if kept else init
                steps, weights = min(leg, _EM_STEPS - done), used.astype(np.float32)
                fit = fit_mixture(self.key, rows, count, weights, init=start, max_steps=steps)
                done = _EM_STEPS if fit.converged else done + steps
                kept = jax.device_get(moments_of(fit.mixture)) | {"steps": np.array(done)}
                self.folder.keep("fit", call, kept)
                report(done)
        assert kept
        return mixture_of(kept)

    def fit(self, rows: np.ndarray, used: np.ndarray, count: int) -> tuple[Mixture, np.ndarray]:
        """At most `count` components for the `used` rows, and which of those it rests on.

        A row is left out if it nearly has a component to itself, or if it alone makes half of a
        component's variance in some column. Either would let draws show that row.
        """
        fewest = used.sum() - max(3, _MOST_LEFT_OUT * used.sum())
        count, init = max(1, min(count, used.sum() // (2 * LEAST_ROWS))), None
        for turn in itertools.count():
            if used.sum() < LEAST_ROWS:
                raise ValueError(
                    f"A target needs {LEAST_ROWS} rows, so that it shows none of them, and "
                    f"only {used.sum()} are usable."
                )
            mixture = self._em(rows, used, int(count), init)
            support = np.asarray(mixture.weights, float) * used.sum()
            is_small = (support < LEAST_ROWS) & (support < support.max())
            owners, squares = _owners(mixture, rows, self.covariance)
            lonely = used & is_small[owners]
            dominant = used & (squares > support[owners] / 2 + 4) & (turn < _OUTLIER_ROUNDS)
            if not is_small.any() and not dominant.any():
                break
            rest = used & ~lonely & ~dominant
            if turn < _FRESH_ROUNDS and max(fewest, LEAST_ROWS) <= rest.sum() < used.sum():
                used, init = rest, None
            else:
                used, init = used & (lonely | ~dominant), _only(mixture, ~is_small)
                count = init.components
        return mixture, used
