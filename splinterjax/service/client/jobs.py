"""Tasks of any size against a remote server, in batches that survive being cut short."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, get_args

import jax
import msgspec
import numpy as np
from jax import Array

from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.core.checks import bad_rows, raise_if, require_choice, require_count
from splinterjax.schemes.lookup.members import as_items
from splinterjax.schemes.lookup.oprf import ELEMENT_BYTES
from splinterjax.schemes.messages import SMALL_SLOTS, ContentError, LimitError
from splinterjax.service.catalogue import Catalogue, Labelled
from splinterjax.service.client.checkpoints import Arrays, Checkpoints, checkpoints_for
from splinterjax.service.client.remote import RemoteServer
from splinterjax.tasks.inverse import inverse, solve
from splinterjax.tasks.lookup import contains, retrieve
from splinterjax.tasks.nearest import nearest
from splinterjax.tasks.products import inner_products

Task = Literal["scores", "nearest", "retrieve", "contains", "inverse", "solve"]
# Either an array, or named columns of one shape whose first axis follows the input's rows.
Result = np.ndarray | Arrays
_Batch = Callable[[Array, Any], Arrays]


@contextlib.contextmanager
def run_job(
    server: RemoteServer,
    task: Task,
    inputs: Any,
    rhs: ArrayLike | None = None,
    *,
    k: int = 10,
    fetch: bool = False,
) -> Iterator[Result]:
    """Run a large task, as `splinterjax query` does, for a `with` block to keep its result.

    If the job or the block is cut short, the same call goes on from the last finished batch. It
    pays again only for the batch that was under way, and only if the table has changed meanwhile.
    Until the block ends, the job's key and results are in `splinterjax/` under `XDG_STATE_HOME`.

    Args:
        server: What `connect` returned, or one of its collections.
        task: "scores", "nearest", "retrieve", "contains", "inverse" or "solve".
        inputs: Queries (queries, dim), indices, the items to test, or a matrix (n, n).
        rhs: For "solve", the right-hand sides, (n,) or (n, columns).
        k: For "nearest", how many records to find for each query.
        fetch: For "nearest", whether to retrieve their items too.

    Yields:
        An array, or for "nearest" the arrays "index", "score" and "tie", each (queries, k). A tie
        is a record whose place is within the scheme's noise. Fetched items are text, under "item",
        or under "id" and "text" if the table has IDs, and are None where no record is left.

    Raises:
        PermissionError: Before anything is spent, if the budget cannot finish the job.
        ValueError: If the inputs do not fit the server, or a reply is wrong.

    >>> import tempfile
    >>> notes = sj.Records([[1, 0], [0, 1]], ["east", "north"])
    >>> with tempfile.TemporaryDirectory() as state, sj.serve(notes, state, budget=9) as running:
    ...     server = sj.connect(running.url, token=running.state.create_token("ada"))
    ...     with sj.run_job(server, "nearest", [[1, 3]], k=2, fetch=True) as found:
    ...         print(found["index"], found["item"])
    [[1 0]] [['north' 'east']]
    """
    require_choice(task, "task", get_args(Task))
    if (rhs is None) == (task == "solve"):
        raise ValueError('"solve" needs `rhs`, and no other task takes it.')
    _ = server.info  # The budget is checked against the table as it is now.
    inputs, slots = _check(task, inputs, server.catalogue, require_count(k, "k"), fetch)
    sides = None if rhs is None else np.asarray(as_real(rhs, "rhs"))
    with checkpoints_for([*server.credentials, task, k, fetch, inputs, sides]) as kept:
        if not kept.resume(server.catalogue.edition):
            # Only a new job is checked, since an old one may have paid for more than it holds.
            _require_budget(server, slots)
            kept.begin(server.catalogue.edition)
        if task == "scores":
            yield _scores(kept, server, inputs)
        elif task == "nearest":
            found = _nearest(kept, server, inputs, k)
            yield found | (_fetch(kept, server, found["index"]) if fetch else {})
        elif task == "retrieve":
            items = _fetch(kept, server, inputs)
            yield items.get("item", items)
        elif task == "contains":
            yield _contains(kept, server, inputs)
        else:
            yield kept.step(task, partial(_invert, inputs, sides, server))["result"]


def _check(
    task: Task, inputs: Any, catalogue: Catalogue, k: int, fetch: bool
) -> tuple[Any, dict[str, int]]:
    """The input as its task takes it, and the slots that the job needs of each account."""
    if task == "contains":
        catalogue.info("item_set")
        is_numbers = isinstance(inputs, np.ndarray) and inputs.dtype != object
        members = inputs if is_numbers else list(as_items(inputs, "inputs"))
        return members, {"queries": len(members)}
    values = np.asarray(as_real(inputs, "inputs"))
    if task in ("inverse", "solve"):
        catalogue.info("inverter")
        return values, {"queries": 1}
    if task == "retrieve":
        catalogue.info("items")
        # `retrieve` checks the server's count afterwards, since a server could lie and then watch.
        indices = values.reshape(-1)
        raise_if(
            ~((indices >= -1) & (indices < 2**53) & (indices == np.floor(indices))),
            "The index at position {index} is not a whole number from 0 up, or -1.",
        )
        return indices.astype(np.int64), {"items": len(indices)}
    info = catalogue.info("database")
    # A file of one vector is read as a column.
    queries = values.T if values.shape == (info.dim, 1) else np.atleast_2d(values)
    if queries.shape[1:] != (info.dim,):
        columns = " × ".join(map(str, queries.shape[1:]))
        raise ValueError(
            f"The queries have {columns} columns, and the server's records have {info.dim}."
        )
    raise_if(bad_rows(queries), "Query {index} holds NaN or infinity.")
    if fetch:
        catalogue.info("items")
    return queries, {"queries": len(queries) * info.passes, "items": len(queries) * k * fetch}


def _require_budget(server: RemoteServer, needed: dict[str, int]) -> None:
    """Refuse at the start what would stop part of the way, with the budget spent."""
    for account, slots in needed.items():
        if slots and (left := server.remaining(account)) is not None and slots > left:
            raise PermissionError(
                f"This needs {slots:,} slots for {account}, and the token has {left:,} left."
            )


def _in_batches(
    kept: Checkpoints, stage: str, rows: Any, longest: Callable[[], int], task: _Batch
) -> list[Arrays]:
    """`task` on all the `rows`, in batches of the `longest` length that the server now takes.

    A server can spoil one entry of its table, and watch which request fails to come. So a failure
    that depends on what was asked counts as a result until every batch has been sent.
    """

    def compute(start: int, key: Array) -> Arrays:
        part = rows[start : start + (length := longest())]
        try:
            result = task(key, part)
        except ContentError as error:
            result = {"failure": np.frombuffer(str(error).encode(), np.uint8)}
        except LimitError:
            if longest() >= length:
                raise
            return compute(start, key)  # The table has just grown, or gained a pass.
        return result | {"rows": np.array(len(part))}

    batches: list[Arrays] = []
    start = 0
    while start < len(rows) or not batches:
        batches.append(batch := kept.step(f"{stage}-{start}", partial(compute, start)))
        start += _length_of(batch)
    if failures := [batch["failure"] for batch in batches if "failure" in batch]:
        # Another run repeats every batch of the stage, and so does not show which one failed.
        kept.undo(stage)
        raise ContentError(failures[0].tobytes().decode())
    return batches


def _length_of(batch: Arrays) -> int:
    """The rows of input that a batch covers. Release 0.3.0 kept only its result."""
    if "rows" in batch:
        return int(batch["rows"])
    return len(_unpacked(batch) if "packed" in batch else next(iter(batch.values())))


def _search(kept: Checkpoints, server: RemoteServer, queries: Any, task: _Batch) -> list[Arrays]:
    def longest() -> int:
        limits, info = server.limits, server.catalogue.info("database")
        most = max(min(len(queries), limits.batch // info.passes), 1)
        return limits.longest_batch(most, info.traffic)

    return _in_batches(kept, "scores", queries, longest, task)


def _scores(kept: Checkpoints, server: RemoteServer, queries: np.ndarray) -> np.ndarray:
    """The scores of the records that there were when the job began."""

    def task(key: Array, part: np.ndarray) -> dict[str, Any]:
        return {"score": inner_products(key, part, server)}

    batches = _search(kept, server, queries, task)
    count = min(batch["score"].shape[1] for batch in batches)
    return np.concatenate([batch["score"][:, :count] for batch in batches])


def _nearest(kept: Checkpoints, server: RemoteServer, queries: np.ndarray, k: int) -> Arrays:
    names = "index", "score", "tie"

    def task(key: Array, part: np.ndarray) -> dict[str, Any]:
        return dict(zip(names, nearest(key, part, server, k, return_ties=True), strict=True))

    batches = _search(kept, server, queries, task)
    for batch in batches:
        # Release 0.3.0 kept no ties, so no place in its batches is known to be certain.
        batch.setdefault("tie", np.ones(batch["index"].shape, bool))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in names}


def _look_up(kept: Checkpoints, server: RemoteServer, asked: Any, task: _Batch) -> list[Arrays]:
    length = min(SMALL_SLOTS * server.limits.batch, server.limits.body // ELEMENT_BYTES)
    return _in_batches(kept, "items", asked, lambda: length, task)


def _contains(kept: Checkpoints, server: RemoteServer, members: Any) -> np.ndarray:
    def task(key: Array, part: Any) -> dict[str, Any]:
        return {"found": contains(key, part, server)}

    return np.concatenate([batch["found"] for batch in _look_up(kept, server, members, task)])


def _unpacked(batch: Arrays) -> list[bytes | None]:
    return msgspec.msgpack.decode(batch["packed"].data)


def _fetch(kept: Checkpoints, server: RemoteServer, indices: np.ndarray) -> Arrays:
    """The column "item", or "id" and "text", with None for a record that is not there."""

    def task(key: Array, part: np.ndarray) -> Arrays:
        items = msgspec.msgpack.encode(retrieve(key, part, server))
        return {"packed": np.frombuffer(items, np.uint8)}

    batches = _look_up(kept, server, indices.reshape(-1), task)
    items = [item for batch in batches for item in _unpacked(batch)]
    names = Labelled.__struct_fields__ if server.catalogue.has_ids else ("item",)
    cells = np.full((len(names), *indices.shape), None, object)
    for place, item in zip(np.ndindex(indices.shape), items, strict=True):
        if item is None or indices[place] < 0:
            continue
        if server.catalogue.has_ids:
            cells[:, *place] = msgspec.structs.astuple(msgspec.json.decode(item, type=Labelled))
        else:
            cells[0, *place] = item.decode(errors="backslashreplace")
    return dict(zip(names, cells, strict=True))


def _invert(matrix: np.ndarray, rhs: np.ndarray | None, server: RemoteServer, key: Array) -> Arrays:
    # Text and float64 files keep all their digits.
    with jax.enable_x64(True):
        if rhs is None:
            return {"result": np.asarray(inverse(key, matrix, server))}
        sides = rhs[:, 0] if rhs.shape[1:] == (1,) else rhs
        return {"result": np.asarray(solve(key, matrix, sides, server))}
