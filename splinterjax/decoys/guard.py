"""Fitting a mixture of which no component rests on a handful of rows."""

import dataclasses
import itertools
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from splinterjax.core.names import counted
from splinterjax.core.numerics import ceil_div
from splinterjax.decoys.runs.costs import Size, fits
from splinterjax.decoys.runs.folder import RunFolder, mixture_of, moments_of
from splinterjax.decoys.runs.progress import Progress, Report
from splinterjax.decoys.schema import LEAST_ROWS, row_slices
from splinterjax.stats.covariances import DIAGONAL_TYPES
from splinterjax.stats.em.fit import fit_mixture
from splinterjax.stats.mixture import Mixture

_EM_STEPS = 100
_FRESH_ROUNDS = 4  # fits from a new start, after which small components are dropped instead
_OUTLIER_ROUNDS = 10
_MOST_LEFT_OUT = 0.01  # as a share of the rows, for being in small components
_AUTO_ROWS, _AUTO_CELLS, _AUTO_MOST = 50_000, 2**24, 32
_AUTO_BESIDE = {2: (3,), 4: (3, 5, 6), 8: (5, 6, 7)}


def _owners(mixture: Mixture, rows: np.ndarray, covariance: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's likeliest component, and its largest squared distance from that in one column."""
    means, variances = np.asarray(mixture.means), np.asarray(mixture.covariances)
    variances = variances if mixture.is_diagonal else np.diagonal(variances, axis1=1, axis2=2)
    owners, squares = np.empty(len(rows), int), np.empty(len(rows))
    for block in row_slices(len(rows), mixture.dim + mixture.components):
        owner = owners[block] = np.asarray(mixture.responsibilities(rows[block])).argmax(axis=1)
        scaled = (rows[block] - means[owner]) ** 2 / variances[owner]
        squares[block] = scaled.mean(axis=1) if covariance == "spherical" else scaled.max(axis=1)
    return owners, squares


def _normalised(mixture: Mixture) -> Mixture:
    return dataclasses.replace(mixture, weights=mixture.weights / mixture.weights.sum())


class Fit(NamedTuple):
    """A mixture, and which rows it rests on."""

    mixture: Mixture
    used: np.ndarray


@dataclasses.dataclass
class Fitter:
    """Runs EM with checkpoints. A resumed run makes the same calls, and finds their results."""

    key: jax.Array
    covariance: str
    folder: RunFolder | None = None
    progress: Report | None = None
    _calls: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def size(self, components: int, dim: int) -> Size:
        """The shape of such a fit."""
        return Size(components, dim, self.covariance in DIAGONAL_TYPES)

    def _em(self, rows: np.ndarray, used: np.ndarray, count: int, init: Mixture | None) -> Mixture:
        call, weights = next(self._calls), used.astype(np.float32)
        kept = self.folder.kept("fit", call) if self.folder else None
        mixture, done = (mixture_of(kept), int(kept["steps"])) if kept else (init, 0)
        leg = self.size(count, rows.shape[1]).em_steps(len(rows))
        while True:
            if self.progress:
                stage = f"Fitting {counted(count, 'component')}, step"
                self.progress(Progress(stage, done, _EM_STEPS))
            if mixture is not None and done >= _EM_STEPS:
                return mixture
            steps = min(leg, _EM_STEPS - done)
            fit = fit_mixture(
                self.key, rows, count, weights, mixture, steps, covariance=self.covariance
            )
            mixture = jax.device_get(fit.mixture)
            done = _EM_STEPS if fit.converged else done + steps
            if self.folder:
                self.folder.keep("fit", call, moments_of(mixture) | {"steps": np.array(done)})

    def fit(self, rows: np.ndarray, used: np.ndarray, count: int | None) -> Fit:
        """A mixture for the `used` rows. Without a `count` of components, BIC chooses one."""
        if count is not None:
            return self._guarded(rows, used, count)
        stride = max(1, ceil_div(len(rows), _AUTO_ROWS), ceil_div(rows.size, _AUTO_CELLS))
        best = self._best(rows[::stride], used[::stride])
        return best if stride == 1 else self._guarded(rows, used, best.mixture.components)

    def _best(self, rows: np.ndarray, used: np.ndarray) -> Fit:
        """Double the count while that helps, and then try the counts beside a small one."""
        best, chosen = self._guarded(rows, used, 1), 1

        def improves(count: int) -> bool:
            nonlocal best, chosen
            fit = self._guarded(rows, best.used, count)
            scores = [float(each.mixture.bic(rows[fit.used])) for each in (fit, best)]
            if scores[0] < scores[1]:
                best, chosen = fit, count
            return scores[0] < scores[1]

        while chosen < _AUTO_MOST and fits(self.size(2 * chosen, rows.shape[1])):
            if not improves(2 * chosen):
                break
        for count in _AUTO_BESIDE.get(chosen, ()):
            if fits(self.size(count, rows.shape[1])):
                improves(count)
        return best

    def fit_classes(
        self, rows: np.ndarray, used: np.ndarray, count: int | None, labels: np.ndarray
    ) -> tuple[Fit, list[int]]:
        """One mixture for each class that has enough rows, joined, and each component's class."""
        parts, owners, fitted = [], [], np.zeros(len(rows), bool)
        for label in np.unique(labels[used & (labels >= 0)]).tolist():
            members = np.flatnonzero(used & (labels == label))
            if len(members) < 2 * LEAST_ROWS:
                continue
            # Classes of about one size then share a compiled program.
            padded = np.resize(members, 1 << (len(members) - 1).bit_length())
            fit = self.fit(rows[padded], np.arange(len(padded)) < len(members), count)
            fitted[padded[fit.used]] = True
            counts = fit.mixture.weights * int(fit.used.sum())
            parts.append(dataclasses.replace(fit.mixture, weights=counts))
            owners += [label] * fit.mixture.components
        if not parts:
            raise ValueError(f"No class has {2 * LEAST_ROWS} rows in the table.")
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        return Fit(_normalised(joined), fitted), owners

    def _guarded(self, rows: np.ndarray, used: np.ndarray, count: int) -> Fit:
        """At most `count` components for the `used` rows.

        A row is left out if it nearly has a component to itself, or if it makes much of a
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
            # A row's share of a variance is its square over the support. The margins spare the
            # rows that chance alone puts far out.
            allowed = np.minimum(support / 2 + 4, support / LEAST_ROWS + 25)
            dominant = used & (squares > allowed[owners]) & (turn < _OUTLIER_ROUNDS)
            if not is_small.any() and not dominant.any():
                break
            rest = used & ~lonely & ~dominant
            if turn < _FRESH_ROUNDS and max(fewest, LEAST_ROWS) <= rest.sum() < used.sum():
                used, init = rest, None
            else:
                init = _normalised(jax.tree.map(itemgetter(~is_small), mixture))
                used = used & (lonely | ~dominant)
                count = init.components
        return Fit(mixture, used)
