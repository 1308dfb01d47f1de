"""A trained decoy of a table: drawing rows from it, describing it, and storing it."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import msgspec
import numpy as np
from jax import Array

from splinterjax.core.checks import require_count
from splinterjax.keys import require_key
from splinterjax.tables.columns.column import Column, bin_spans
from splinterjax.tables.drawing import as_arrow, draw_bins, draw_values
from splinterjax.tables.summary import summarise
from splinterjax.tables.target import GaussianTarget, tightened

if TYPE_CHECKING:
    import pyarrow as pa

_BATCH_CELLS = 2**22
_FEWEST_DRAWN = 8192  # a relation is tightened by exchanging values, which needs many


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TableDecoy:
    """What `fit_table` returns. It may be published, as may any number of rows drawn from it.

    `print(decoy)` says what became of each column, and `sj.save` stores it.

    Attributes:
        columns: What was found of each column.
        probabilities: The probability of each bin of each column in each component, with shape
            (bins, components). The components weigh the same.
        target: The Gaussian mixture of the continuous columns, or None if there are under two.
        rows: The noisy count of the table's rows.
        epsilon: The ε of its guarantee.
        delta: The δ of its guarantee.
        warnings: What its owner should know, such as that the table was too small.
    """

    columns: tuple[Column, ...]
    probabilities: np.ndarray
    target: GaussianTarget | None
    rows: int
    epsilon: float
    delta: float
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<TableDecoy of {len(self.columns)} columns, with ε = {self.epsilon:g}>"

    def __str__(self) -> str:
        guarantee = f"epsilon = {self.epsilon:g} and delta = {self.delta:g}"
        heading = f"A decoy of about {self.rows:,} rows, with {guarantee}."
        ending = "A value that few rows hold may be left out. Declared categories are found best."
        return "\n".join([heading, *summarise(self.columns), ending, *self.warnings])

    def _draw(self, generator: np.random.Generator, rows: int) -> np.ndarray:
        """Values of shape (columns, rows), in which each component has its exact share."""
        drawn, count = max(rows, _FEWEST_DRAWN), self.probabilities.shape[1]
        components = ((np.arange(drawn) + generator.random()) * count / drawn).astype(int)
        values = np.empty((len(self.columns), drawn))
        for each, column, span in zip(values, self.columns, bin_spans(self.columns), strict=True):
            bins = draw_bins(generator, self.probabilities[span], components.clip(max=count - 1))
            each[:] = draw_values(generator, column, bins)
        if self.target is not None:
            values[self.target.places] = tightened(self.target, values[self.target.places])
        return values[:, generator.permutation(drawn)[:rows]]

    def batches(self, key: Array, rows: int | None = None) -> Iterator["pa.Table"]:
        """The rows of `sample`, in tables of bounded size.

        Args:
            key: Any JAX key. It need not be secret.
            rows: How many rows to draw in all. The default is the noisy count of the table's.
        """
        import pyarrow as pa

        left = self.rows if rows is None else require_count(rows, "rows", minimum=0)
        # The key is hashed, since it may be a secret one and NumPy's generator hides nothing.
        seed = hashlib.sha256(np.asarray(jax.random.key_data(require_key(key))).tobytes())
        generator = np.random.default_rng(list(seed.digest()))
        most = max(_BATCH_CELLS // len(self.columns), _FEWEST_DRAWN)
        sizes = (min(most, left - done) for done in range(0, max(left, 1), most))
        names = [column.name for column in self.columns]
        drawn = (self._draw(generator, size) for size in sizes)
        return (pa.table(list(map(as_arrow, self.columns, values)), names) for values in drawn)

    def sample(self, key: Array, rows: int | None = None) -> "pa.Table":
        """Draw rows that look like the table's. This spends no more privacy.

        Args:
            key: Any JAX key. It need not be secret.
            rows: How many rows to draw. The default is the noisy count of the table's.

        Returns:
            An Arrow table with the table's column names. `.to_pandas()` gives a data frame.
        """
        import pyarrow as pa

        return pa.concat_tables(self.batches(key, rows))

    def to_tensors(self) -> dict[str, np.ndarray]:
        """The arrays that `sj.save` writes: the probabilities, and all else as JSON."""
        rest = dataclasses.replace(self, probabilities=np.zeros(0))
        text = msgspec.json.encode(rest, enc_hook=lambda array: array.tolist())
        return {"probabilities": self.probabilities, "json": np.frombuffer(text, np.uint8)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Any]) -> "TableDecoy":
        """The inverse of `to_tensors`.

        Args:
            tensors: The arrays of a saved decoy, by name.
        """
        text = tensors["json"].tobytes()
        rest = msgspec.json.decode(text, type=cls, dec_hook=lambda _, values: np.array(values))
        return dataclasses.replace(rest, probabilities=tensors["probabilities"])
