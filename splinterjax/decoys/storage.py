"""Saving mixtures and training states as safetensors files."""

import contextlib
import json
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from splinterjax.decoys.parameters import Frame, Parameters
from splinterjax.decoys.training import DecoyState
from splinterjax.stats.mixture import Mixture

FORMAT_VERSION = 1


@contextlib.contextmanager
def atomically(path: str | os.PathLike) -> Iterator[Path]:
    """A file to write in place of `path`. After any crash, `path` is all old or all new."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.touch()
        usual = partial.stat().st_mode
        yield partial
        partial.chmod(usual)  # safetensors makes its files private
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    return json.dumps({name: zlib.crc32(tensors[name].data) for name in sorted(tensors)})


def write_tensors(path: str | os.PathLike, kind: str, arrays: dict[str, Any]) -> None:
    """Named arrays, with the file's kind, the format version and checksums."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"splinterjax": str(FORMAT_VERSION), "kind": kind, "crc32": _checksum(tensors)}
    with atomically(path) as partial:
        safetensors.numpy.save_file(tensors, partial, metadata)


def read_tensors(path: str | os.PathLike) -> tuple[str, dict[str, np.ndarray]]:
    """The kind and the arrays of a file from `write_tensors`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
    version = metadata.get("splinterjax")
    if version is None:
        raise ValueError(f"{path} was not written by splinterjax.")
    if version != str(FORMAT_VERSION):
        raise ValueError(f"{path} has format version {version}; upgrade splinterjax to read it.")
    if metadata.get("crc32") != _checksum(tensors):
        raise ValueError(f"{path} is damaged: its arrays do not match their checksums.")
    return metadata["kind"], tensors


def save(path: str | os.PathLike, value: Mixture | DecoyState) -> None:
    """Write a mixture or a training state, or a batch of either, atomically.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "target.safetensors")
    ...     sj.save(path, sj.random_mixture(jax.random.key(0), dim=3, components=4))
    ...     sj.load(path).means.shape
    (4, 3)
    """
    if not isinstance(value, Mixture | DecoyState):
        raise TypeError(
            f"`value` must be a Mixture or a DecoyState, not {type(value).__name__}. "
            "From a run or a fit, save its `.mixture` or `.state`."
        )
    arrays = {
        jax.tree_util.keystr(route, simple=True, separator="."): leaf
        for route, leaf in jax.tree.leaves_with_path(value)
    }
    write_tensors(path, "mixture" if isinstance(value, Mixture) else "decoy state", arrays)


def load(path: str | os.PathLike) -> Any:
    """What `save` wrote. A file of float64 needs `jax_enable_x64`, so that no digit is lost."""
    kind, tensors = read_tensors(path)
    if any(jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype for array in tensors.values()):
        raise ValueError(f"{path} holds 64-bit values; turn on jax_enable_x64 to load it.")
    arrays = jax.device_put(tensors)
    if kind == "mixture":
        return Mixture(**arrays)
    if kind != "decoy state":
        raise ValueError(f"{path} holds a {kind}, not a mixture or a training state.")
    count = sum(name.startswith("optimizer_state.") for name in arrays)
    return DecoyState(
        Frame(*(arrays[f"frame.{name}"] for name in Frame._fields)),
        Parameters(*(arrays[f"parameters.{name}"] for name in Parameters._fields)),
        tuple(arrays[f"optimizer_state.{index}"] for index in range(count)),
        arrays["steps"],
    )
