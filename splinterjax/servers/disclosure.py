"""What a budget of queries gives away of a database's records. It needs only NumPy."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from splinterjax.core.names import counted
from splinterjax.schemes.database import live_rows
from splinterjax.servers.database import Database
from splinterjax.servers.precision import spread_sample, unit_rows
from splinterjax.servers.updates import StoredRecords

_MOST_RECORDS, _MOST_VALUES = 4000, 2**21
# Of the 32 bits in a reply's word, a request formed by hand can use about this many.
_BITS_PER_SLOT = 28
_MOST_LEVELS = 2**12


def sample_size(dim: int) -> int:
    """How many records of `dim` columns are enough for `rebuilt_cosines`, and quick."""
    return min(_MOST_RECORDS, _MOST_VALUES // dim + 2)


def rebuilt_cosines(records: Float[np.ndarray, "n dim"], budgets: Sequence[int]) -> list[float]:
    """For each budget, the median cosine between a record and what a client rebuilds of it.

    The client has other data like the records, for which a random half of them stands. It asks
    along that data's principal axes, and takes that data's mean for the directions that are left.
    """
    rng, dim = np.random.default_rng(0), records.shape[1]
    known, hidden = np.array_split(rng.permutation(records / (np.abs(records).max() or 1)), 2)
    known, hidden = (known, hidden) if len(hidden) else (0 * known, known)
    mean = known.mean(axis=0, keepdims=True)
    axes = np.linalg.svd(known - mean, full_matrices=False)[2].T
    if (lacking := max(budget * (budget < dim) for budget in budgets) - axes.shape[1]) > 0:
        axes = np.linalg.qr(np.hstack([axes, rng.standard_normal((dim, lacking))]))[0]
    scores, truth = (hidden - mean) @ axes, unit_rows(hidden)

    def median_cosine(budget: int) -> float:
        rebuilt = unit_rows(mean + scores[:, :budget] @ axes[:, :budget].T)
        return float(np.median((rebuilt * truth).sum(axis=1)))

    return [1.0 if budget >= dim else median_cosine(budget) for budget in budgets]


def slots_for_exact(records: Float[np.ndarray, "n dim"]) -> int:
    """About how many slots give every record exactly, to a client that forms its own requests.

    That is one for each column, unless the values lie on a grid so coarse that several fit a word.
    """
    values, dim = np.unique(records), records.shape[1]
    steps = (values - values[0]) / np.diff(values).min(initial=np.inf)
    if steps[-1] >= _MOST_LEVELS or not np.allclose(steps, np.rint(steps), rtol=0, atol=1e-3):
        return dim
    return max(math.ceil(dim * math.log2(steps[-1] + 1) / _BITS_PER_SLOT), 1)


def describe_exposure(database: Database, budget: int) -> str:
    """A sentence for the owner on what one token can learn of the records with `budget` slots.

    The database's `noise` is left out, since a client can scale its queries up past it.
    """
    info, slots = database.info, f"A budget of {counted(budget, 'slot')}"
    live = live_rows(info)
    if not (budget and len(live)):
        return f"{slots} reads nothing of {counted(len(live), 'record')}."
    if info.public:
        return "These records are public: one reply to real-valued splinters determines them all."
    chosen = live[spread_sample(len(live), sample_size(info.dim))]
    records = StoredRecords.of(info, database.forward).with_bias(chosen)[0]
    if budget >= (exact := slots_for_exact(records)):
        return f"{slots} gives every record away: about {exact:,} can read them all exactly."
    before, after = rebuilt_cosines(
        records if info.centre is None else records - info.centre[None], [0, budget]
    )
    sentence = (
        f"{slots} lets a client that has similar data rebuild the records to a median cosine of "
        f"{after:.2f}, from {before:.2f} with no query."
    )
    return sentence + " Each backward query can also return one record whole." * info.gradients
