"""Writing a query's result as a table, JSON or .npy."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

# Either an array, or named columns of one shape whose first axis follows the input's rows.
Result = np.ndarray | dict[str, np.ndarray]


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
        target = self.path if self.path.exists() else self.path.parent
        if not (self.path.parent.is_dir() and os.access(target, os.W_OK)):
            raise OSError(f"Cannot write {self.path}: its folder is missing, or it is read-only.")

    def write(self, result: Result) -> None:
        """Print the result, or save it."""
        if self.path is None:
            for line in [_json(result)] if self.as_json else _table(result):
                print(line)
        elif self.path.suffix.lower() == ".json":
            self.path.write_text(_json(result) + "\n")
        else:
            with self.path.open("wb") as file:
                np.save(file, _array(result), allow_pickle=False)


def _json(result: Result) -> str:
    if isinstance(result, dict):
        return json.dumps({name: column.tolist() for name, column in result.items()})
    return json.dumps(result.tolist())


def _array(result: Result) -> np.ndarray:
    if not isinstance(result, dict):
        return result.astype(str) if result.dtype == object else result
    return np.rec.fromarrays(list(map(_array, result.values())), names=list(result))  # type: ignore


def _cell(value: Any) -> str:
    if isinstance(value, str):
        # A server's text must not steer the terminal.
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value)
    return str(value).lower()


def _table(result: Result) -> Iterator[str]:
    """Tab-separated rows. Named columns get a header, and the number of the input's row."""
    if not isinstance(result, dict):
        for row in result if result.ndim > 1 else result[:, None]:
            yield "\t".join(map(_cell, row))
        return
    yield "\t".join(["query", *result])
    for index in np.ndindex(next(iter(result.values())).shape):
        yield "\t".join([str(index[0]), *(_cell(column[index]) for column in result.values())])
