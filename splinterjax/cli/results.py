"""Writing a query's result as a table, JSON or .npy."""

import dataclasses
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from splinterjax.core.files import atomically
from splinterjax.service.client.jobs import Result


@dataclasses.dataclass(frozen=True)
class Output:
    """Where a result goes. It is checked first, since a result costs budget."""

    path: Path | None
    as_json: bool

    def __post_init__(self) -> None:
        if self.path is None:
            return
        if self.path.suffix.lower() not in ((".json",) if self.as_json else (".json", ".npy")):
            raise ValueError("--output must end in .json, or without --json in .npy.")
        places = [self.path.parent, *[self.path] * self.path.exists()]
        if not (self.path.parent.is_dir() and all(os.access(each, os.W_OK) for each in places)):
            raise OSError(f"Cannot write {self.path}: its folder is missing, or it is read-only.")

    def write(self, result: Result) -> None:
        """Print the result, or save it."""
        if self.path is None:
            for line in [_json(result)] if self.as_json else _table(result):
                print(line)
            return
        with atomically(self.path) as partial, partial.open("wb") as file:
            if self.path.suffix.lower() == ".json":
                file.write(_json(result).encode() + b"\n")
            else:
                # In memory first, because NumPy's own writes do not say why they failed.
                np.save(content := io.BytesIO(), _array(result), allow_pickle=False)
                file.write(content.getbuffer())


def _json(result: Result) -> str:
    """A removed record's score and item are null."""

    def listed(array: np.ndarray) -> Any:
        if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
            array = np.where(finite, array.astype(object), None)  # type: ignore[call-overload]
        return array.tolist()

    return json.dumps(result, default=listed)


def _array(result: Result) -> np.ndarray:
    if not isinstance(result, dict):
        return np.where(result, result, "").astype(str) if result.dtype == object else result
    return np.rec.fromarrays(list(map(_array, result.values())), names=list(result))  # type: ignore


def _cell(value: Any) -> str:
    if isinstance(value, str):
        # A server's text must not steer the terminal.
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value)
    return "" if value is None else str(value).lower()


def _table(result: Result) -> Iterator[str]:
    """Tab-separated rows. Named columns get a header, and the number of the input's row."""
    if not isinstance(result, dict):
        for row in result if result.ndim > 1 else result[:, None]:
            yield "\t".join(map(_cell, row))
        return
    yield "\t".join(["query", *result])
    for index in np.ndindex(next(iter(result.values())).shape):
        yield "\t".join([str(index[0]), *(_cell(column[index]) for column in result.values())])
