"""The tables that `serve` builds from files."""

import hashlib
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import safetensors

from splinterjax.cli.limits import require_memory
from splinterjax.cli.records import Reading, read_records
from splinterjax.cli.tables.table import counted, listed
from splinterjax.servers.database import Database
from splinterjax.servers.items import ItemTable
from splinterjax.service.server.tables import Contents, Source

# A prepared value is an int32, and a float64 of its spectrum.
_BYTES_FOR_A_VALUE = 12


class Scoring(NamedTuple):
    """The options of `Database.from_records`."""

    metric: str
    public: bool
    gradients: bool
    noise: float
    passes: int | None


def _digest(paths: list[Path | None], *options: Any) -> bytes:
    digest = hashlib.sha256(repr((options, jax.config.jax_enable_x64)).encode())  # type: ignore
    for path in paths:
        if path is not None:
            if not path.is_file():
                raise ValueError(f"{path} must be an ordinary file that exists.")
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        digest.update(b"\0")
    return digest.digest()


def _database(records: Any, scoring: Scoring, bias: Any = None) -> Database:
    needed = records.size * _BYTES_FOR_A_VALUE * (1 + scoring.gradients)
    require_memory(needed, "Serving these records", "Share them out among several machines.")
    return Database.from_records(records, **scoring._asdict(), bias=bias)


def _table(path: Path | None, lines: Path | None, reading: Reading, scoring: Scoring) -> Source:
    def build() -> Contents:
        vectors, texts, ids, names = read_records(path, lines, reading)
        database = None if vectors is None else _database(vectors, scoring)
        items = None if texts is None else ItemTable.from_items(texts, public=scoring.public)
        columns = {"id_column": reading.id_column, "text_column": reading.text_column}
        return Contents(database, items, ids, {"columns": names, **columns})

    return Source(_digest([path, lines], reading, scoring), build)


def _layer(path: Path, matrix: str, bias: str | None, scoring: Scoring) -> Contents:
    with safetensors.safe_open(path, "numpy") as file:
        weights, shifts = file.get_tensor(matrix), bias and file.get_tensor(bias)
    # Flax keeps one output in each column, and PyTorch and Equinox one in each row.
    records = weights.T if matrix.endswith("kernel") else weights
    return Contents(_database(records, scoring, shifts))


def _layers(path: Path, prefix: str, scoring: Scoring) -> dict[str, Source]:
    """A collection for each matrix. NAME.weight or NAME.kernel is called NAME, with NAME.bias."""
    digest, sources = _digest([path], scoring), {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if "splinterjax" in (file.metadata() or {}):
                raise ValueError(f"{path} is from sj.save. Serve it with sj.serve(sj.load(...)).")
            ranks = {name: len(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
    for matrix in [name for name, rank in ranks.items() if rank == 2]:
        stem = matrix[:-6] if matrix.endswith(("weight", "kernel")) else None
        bias = f"{stem}bias" if stem is not None and ranks.get(f"{stem}bias") == 1 else None
        name = stem[:-1] if stem and stem[-1] in "./" else matrix
        sources[prefix + name] = Source(digest, partial(_layer, path, matrix, bias, scoring))
        for used in (matrix, bias):
            ranks.pop(used, None)  # type: ignore[arg-type]
    if not sources:
        raise ValueError(f"{path} holds no matrix.")
    aside = f"; set aside {listed(list(ranks))}" if ranks else ""
    print(f"Read {path}: {counted(len(sources), 'layer')}{aside}", file=sys.stderr)
    return sources


def sources_of(
    arguments: list[str], lines: Path | None, reading: Reading, scoring: Scoring
) -> dict[str, Source]:
    """The table of each collection, from arguments that are FILE or NAME=FILE."""
    if not arguments:
        return {"": _table(None, lines, reading, scoring)} if lines else {}
    sources: dict[str, Source] = {}
    for argument in arguments:
        is_named = "=" in argument and not Path(argument).exists()
        name, file = argument.split("=", 1) if is_named else ("", argument)
        has_layers = Path(file).suffix.lower() == ".safetensors"
        if lines and (has_layers or len(arguments) > 1):
            raise ValueError("--items goes with one table. Give several their texts with --text.")
        if has_layers:
            found = _layers(Path(file), name and f"{name}/", scoring)
        else:
            found = {name: _table(Path(file), lines, reading, scoring)}
        if found.keys() & sources.keys():
            raise ValueError(f"{file} needs a name of its own. Write it as NAME={file}.")
        sources |= found
    return sources
