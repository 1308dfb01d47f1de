"""The certified decoys of a finished run, and synthetic rows from them."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax import Array

from splinterjax.core.checks import require_count
from splinterjax.core.names import find_column
from splinterjax.decoys.results import Stop
from splinterjax.decoys.runs.folder import MOMENTS, UNKNOWN_STOP, RunFolder, mixture_of
from splinterjax.decoys.schema import Schema, Target, TargetColumn, numbered_names, without_schema
from splinterjax.decoys.storage import Tensors
from splinterjax.keys import require_key
from splinterjax.stats.mixture import Mixture

if TYPE_CHECKING:
    import pyarrow as pa

_BLOCK_CELLS = 2**22
_MOST_BLENDED = 16


def _blend(decoys: Mixture, rng: np.random.Generator) -> Mixture:
    """An even blend of a few decoys. It is within τ of the target, since each of them is."""
    count = np.clip(_BLOCK_CELLS // math.prod(decoys.covariances.shape[1:]), 1, _MOST_BLENDED)
    chosen = rng.permutation(len(decoys.weights))[:count]
    blend = jax.tree.map(lambda leaf: np.concatenate(np.asarray(leaf)[chosen]), decoys)
    return Mixture(blend.weights / len(chosen), blend.means, blend.covariances)


def _in_form(draws: np.ndarray, column: TargetColumn, is_whole: bool) -> np.ndarray:
    """One column's draws, within its range. Float32 cannot hold every whole or constant value."""
    lower = -np.inf if column.lower is None else column.lower
    upper = np.inf if column.upper is None else column.upper
    if is_whole or column.whole:
        return np.rint(draws, dtype=float).clip(np.ceil(lower), np.floor(upper)).astype(np.int64)
    return np.full(len(draws), lower) if lower == upper else draws.clip(lower, upper)


class TrainedDecoys(NamedTuple):
    """What `train_decoys` and `load_run` return.

    Attributes:
        target: The mixture that the decoys imitate.
        decoys: The certified decoys, as one batch of mixtures. Index it to get one of them.
        schema: The columns of the target's table, if the target came from `fit_target`.
    """

    target: Mixture
    decoys: Mixture
    schema: Schema | None

    def sample(self, key: Array, rows: int, *, whole: Sequence[str] | bool = ()) -> "pa.Table":
        """Draw synthetic rows under the table's column names, and within each column's range.

        They are safe to publish only if the target was fitted with `epsilon`.

        Args:
            key: A random key.
            rows: How many rows to draw.
            whole: Columns to round to whole numbers, beside those that the schema marks. True
                rounds them all.

        Returns:
            An Arrow table. If the target has classes, its last column holds the labels.
        """
        import pyarrow as pa

        return pa.concat_tables(self.sample_blocks(key, rows, whole=whole))

    def sample_blocks(
        self, key: Array, rows: int, *, whole: Sequence[str] | bool = ()
    ) -> Iterator["pa.Table"]:
        """The rows that `sample` gives for this `key`, `rows` and `whole`, as several tables.

        Each holds a few million cells at most, so any number of rows can be written to a file.
        """
        import pyarrow as pa

        key, rows = require_key(key), require_count(rows, "rows")
        schema = self.schema or Schema(tuple(map(TargetColumn, numbered_names(self.target.dim))))
        names = [column.name for column in schema.columns]
        listed = () if isinstance(whole, bool) else [whole] if isinstance(whole, str) else whole
        try:
            rounded = {find_column(name, names) for name in listed}
        except ValueError as error:
            raise ValueError(f"Cannot round the table to whole numbers: {error}") from None
        is_whole = [whole is True or place in rounded for place in range(len(names))]
        rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,))))
        source = _blend(self.decoys, rng)
        longest = max(1, _BLOCK_CELLS // (source.dim + source.components))
        length = min(1 << (rows - 1).bit_length(), longest)
        for block, start in enumerate(range(0, rows, length)):
            draws = source.sample(jax.random.fold_in(key, block), length)
            by_column = np.ascontiguousarray(np.asarray(draws).T)
            table = pa.table(list(map(_in_form, by_column, schema.columns, is_whole)), names=names)
            if schema.classes:
                # The target's odds at each draw keep rows and labels together within τ of its own.
                odds = np.asarray(self.target.responsibilities(draws), float).cumsum(axis=1)
                owners = (odds < rng.random((length, 1)) * odds[:, -1:]).sum(axis=1)
                table = table.append_column(schema.label, pa.array(schema.classes).take(owners))
            yield table.slice(0, rows - start)


def causes_of_misses(results: Tensors) -> str:
    """Why decoys were not certified, as sentences."""
    stops = set(results["stop"][~results["converged"]].tolist()) - {UNKNOWN_STOP}
    return " ".join(Stop(stop).cause for stop in sorted(stops))


def certified(target: Mixture, results: Tensors, folder: RunFolder) -> TrainedDecoys:
    """The decoys among a folder's `results` that reached τ."""
    if not (converged := results["converged"]).any():
        raise ValueError(f"No decoy in {folder.path} is certified. {causes_of_misses(results)}")
    if results["means"].shape[-1] != target.dim:
        raise ValueError(f"The files in {folder.path} are not all from one run.")
    chosen = slice(None) if converged.all() else converged
    decoys = jax.device_put(mixture_of({name: results[name][chosen] for name in MOMENTS}))
    schema = target.schema if isinstance(target, Target) else None
    return TrainedDecoys(without_schema(target), decoys, schema)


def load_run(folder: str | os.PathLike) -> TrainedDecoys:
    """Open a folder that `train_decoys` or `splinterjax train` has finished.

    Args:
        folder: The run's folder, from this release or any earlier one.

    Returns:
        The target and its certified decoys. Any decoy that missed τ is left out.

    Raises:
        ValueError: If the run is unfinished or damaged, or no decoy in it is certified.

    >>> import tempfile
    >>> target = sj.random_mixture(jax.random.key(0), dim=3, components=4)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = sj.train_decoys(folder, target, 10)
    ...     sj.load_run(folder).decoys[0].components
    8
    """
    run = RunFolder(folder)
    files = run.manifest_file, run.decoys_file, run.certificates_file
    if not all(file.exists() for file in files) or (target := run.target()) is None:
        raise ValueError(f"{folder} holds no finished run. Let its training run to the end.")
    return certified(target, run.results(), run)
