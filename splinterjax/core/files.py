"""Writing files atomically, and arrays as safetensors with a format version."""

import contextlib
import json
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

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
