"""What a table is first built from: records in memory or in files, layers, or local servers."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
import safetensors

from splinterjax.core.names import counted, listed
from splinterjax.servers.items import ItemTable
from splinterjax.service.server.blocks import Rows
from splinterjax.service.server.journal import Options
from splinterjax.service.server.prepared import Prepared, prepare_database
from splinterjax.service.server.records import (
    RecordFile,
    Records,
    log,
    require_one_each,
    served_items,
)


class Contents(NamedTuple):
    """A table as it is first built.

    `rows` are None unless it can be changed. `described` holds what it knows of the table's `Form`.
    """

    prepared: Prepared
    rows: Rows | None
    described: dict[str, Any]


class Source(NamedTuple):
    """How to build a table, and a digest of its records. A `built` one has its own options.

    Both take a while, so they wait until the server has claimed its folder.
    """

    digest: Callable[[], bytes]
    build: Callable[[Options], Contents]
    built: Prepared | None = None


def _digest(arrays: dict[str, Any], *others: Any) -> bytes:
    is_float64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    digest = hashlib.sha256(msgspec.msgpack.encode([is_float64, others]))
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()


def _contents_of(records: Records, columns: tuple[Any, Any], options: Options) -> Contents:
    vectors, items = records.vectors, served_items(records)
    database = None if vectors is None else prepare_database(vectors, options)
    table = None if items is None else ItemTable.from_items(items, public=options.public_items)
    described = {"columns": records.columns, "id_column": columns[0], "text_column": columns[1]}
    rows = Rows(np.arange(records.count), vectors, items)
    return Contents(Prepared(0, database, table), rows, described)


def from_records(records: Records) -> Source:
    """The source of a table whose records are in memory."""
    arrays = {} if records.vectors is None else {"vectors": records.vectors}
    columns = "id" if records.ids else None, "text" if records.ids and records.items else None
    digest = partial(_digest, arrays, records.items, records.ids, records.columns)
    return Source(digest, partial(_contents_of, records, columns))


def from_servers(database: Any, items: Any) -> Source:
    """The source of a table whose `Database`, `ItemTable` or both are built already."""
    require_one_each(records=database and database.info.count, items=items and items.info.count)
    built = Prepared(0, database, items)
    texts = cache(built.read_items)

    def build(_: Options) -> Contents:
        rows = None if built.obstacle else built.live_rows(texts())
        return Contents(built, rows, {"lacks_norms": built.options.metric == "cosine"})

    def digest() -> bytes:
        return _digest(database.to_tensors() if database else {}, items and items.origin, texts())

    return Source(digest, build, built)


def from_file(name: str, file: RecordFile) -> dict[str, Source]:
    """The source of the collection `name`, or of one for each layer in a safetensors file."""
    digest, columns = cache(lambda: _digest({}, file.digest())), (file.id_column, file.text_column)
    if file.path is None or Path(file.path).suffix.lower() != ".safetensors":
        return {name: Source(digest, lambda options: _contents_of(file.read(), columns, options))}
    if file.items:
        raise ValueError("`items` go with a table, and not with a file of layers.")
    return {
        (name and f"{name}/") + layer: Source(digest, partial(_layer, Path(file.path), *tensors))
        for layer, tensors in _find_layers(Path(file.path)).items()
    }


def _layer(path: Path, matrix: str, bias: str | None, options: Options) -> Contents:
    with safetensors.safe_open(path, "numpy") as file:
        weights, shifts = file.get_tensor(matrix), bias and file.get_tensor(bias)
    # Flax keeps one output in each column, and PyTorch and Equinox one in each row.
    vectors = weights.T if matrix.endswith("kernel") else weights
    rows = None if bias else Rows(np.arange(len(vectors)), vectors, None)
    return Contents(Prepared(0, prepare_database(vectors, options, shifts), None), rows, {})


def _find_layers(path: Path) -> dict[str, tuple[str, str | None]]:
    """Each matrix with its bias. NAME.weight or NAME.kernel is called NAME, and has NAME.bias."""
    if not path.is_file():
        raise ValueError(f"{path} must be an ordinary file that exists.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if "splinterjax" in (file.metadata() or {}):
                raise ValueError(f"{path} is from sj.save. Serve it with sj.serve(sj.load(...)).")
            ranks = {name: len(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
    layers = {}
    for matrix in [name for name, rank in ranks.items() if rank == 2]:
        stem = matrix[:-6] if matrix.endswith(("weight", "kernel")) else None
        bias = f"{stem}bias" if stem is not None and ranks.get(f"{stem}bias") == 1 else None
        layers[stem[:-1] if stem and stem[-1] in "./" else matrix] = matrix, bias
    if not layers:
        raise ValueError(f"{path} holds no matrix.")
    used = {name for pair in layers.values() for name in pair}
    aside = listed([name for name in ranks if name not in used])
    log.info("Read %s: %s%s", path, counted(len(layers), "layer"), aside and f"; set aside {aside}")
    return layers
