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
from splinterjax.service.server.records import RecordFile, Records, require_one_each, served_items
from splinterjax.service.server.store.blocks import LiveRecords
from splinterjax.service.server.store.journal import Form
from splinterjax.service.server.store.prepared import Prepared
from splinterjax.service.wire import log


class TableInput(NamedTuple):
    """The first records of a table. One that is `built` already has its own options.

    `digest` and `read` take a while, so they wait until the server has claimed its folder.
    """

    digest: Callable[[], bytes]
    read: Callable[[], tuple[LiveRecords, Form]]
    built: Prepared | None = None
    bias: np.ndarray | None = None


def _digest(arrays: dict[str, Any], *others: Any) -> bytes:
    is_float64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    digest = hashlib.sha256(msgspec.msgpack.encode([is_float64, others]))
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()


def _numbered(records: Records, file: RecordFile) -> tuple[LiveRecords, Form]:
    """The records at the first indices, and their form, with the names that their `file` gives."""
    vectors, items = records.vectors, served_items(records)
    form = Form(
        dim=None if vectors is None else vectors.shape[1],
        has_items=items is not None,
        columns=records.columns,
        id_column=file.id_column or ("id" if records.ids else None),
        text_column=file.text_column or ("text" if records.ids and records.items else None),
    )
    return LiveRecords(np.arange(records.count), vectors, items), form


def from_records(records: Records) -> TableInput:
    """The input of a table whose records are in memory."""
    arrays = {} if records.vectors is None else {"vectors": records.vectors}
    digest = partial(_digest, arrays, records.items, records.ids, records.columns)
    return TableInput(digest, partial(_numbered, records, RecordFile()))


def from_servers(database: Any, items: Any) -> TableInput:
    """The input of a table whose `Database`, `ItemTable` or both are built already."""
    require_one_each(records=database and database.info.count, items=items and items.info.count)
    built = Prepared(database, items)
    texts, is_cosine = cache(built.read_items), built.options.metric == "cosine"
    form = Form(database and database.info.dim, items is not None, lacks_norms=is_cosine)

    def digest() -> bytes:
        return _digest(database.to_tensors() if database else {}, items and items.origin, texts())

    return TableInput(digest, lambda: (built.live_records(texts()), form), built)


def from_file(name: str, file: RecordFile) -> dict[str, TableInput]:
    """The input of the collection `name`, or of one for each layer in a safetensors file."""
    digest = cache(lambda: _digest({}, file.digest()))
    if file.path is None or Path(file.path).suffix.lower() != ".safetensors":
        return {name: TableInput(digest, lambda: _numbered(file.read(), file))}
    if file.items:
        raise ValueError("`items` go with a table, and not with a file of layers.")
    path, prefix = Path(file.path), name and f"{name}/"
    return {
        prefix + layer: TableInput(digest, partial(_read_layer, path, matrix), bias=bias)
        for layer, (matrix, bias) in _find_layers(path).items()
    }


def _read_layer(path: Path, matrix: str) -> tuple[LiveRecords, Form]:
    with safetensors.safe_open(path, "numpy") as file:
        weights = file.get_tensor(matrix)
    # Flax keeps one output in each column, and PyTorch and Equinox one in each row.
    return _numbered(Records(weights.T if matrix.endswith("kernel") else weights), RecordFile())


def _find_layers(path: Path) -> dict[str, tuple[str, np.ndarray | None]]:
    """Each matrix's name with its bias. NAME.weight or NAME.kernel is NAME, and has NAME.bias."""
    if not path.is_file():
        raise ValueError(f"{path} must be an ordinary file that exists.")
    try:
        file = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
    layers, used = {}, set()
    with file:
        if "splinterjax" in (file.metadata() or {}):
            raise ValueError(f"{path} is from sj.save. Serve it with sj.serve(sj.load(...)).")
        ranks = {name: len(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        for matrix in [name for name, rank in ranks.items() if rank == 2]:
            stem = matrix[:-6] if matrix.endswith(("weight", "kernel")) else None
            bias = f"{stem}bias" if stem is not None and ranks.get(f"{stem}bias") == 1 else None
            layer = stem[:-1] if stem and stem[-1] in "./" else matrix
            layers[layer] = matrix, file.get_tensor(bias) if bias else None
            used |= {matrix, bias}
    if not layers:
        raise ValueError(f"{path} holds no matrix.")
    aside = listed([name for name in ranks if name not in used])
    log.info("Read %s: %s%s", path, counted(len(layers), "layer"), aside and f"; set aside {aside}")
    return layers
