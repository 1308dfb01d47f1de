"""Writing files atomically, and arrays as safetensors with a format version."""

import contextlib
import errno
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

FORMAT_VERSION = 1
_PARTIAL = f".*.{'[0-9a-f]' * 32}.partial"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomically(path: str | os.PathLike, private: bool = False) -> Iterator[Path]:
    """A file to write in place of `path`. After any crash, `path` is all old or all new.

    Only its owner can read a `private` file. Any other keeps the permissions that it had.
    A failure of the disk names `path`.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {Path(path).parent}.")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is not an ordinary file.")
    # A folder also catches the temporary files that the writer makes for itself.
    scratch = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex}.partial")
    partial = scratch / target.name
    try:
        scratch.mkdir(0o700)
        partial.touch()
        mode = 0o600 if private else (target if target.exists() else partial).stat().st_mode
        yield partial
        _sync(partial)
        partial.chmod(mode)
        partial.replace(target)
        with contextlib.suppress(OSError):  # Windows and some network disks sync no folders
            _sync(target.parent)
    except OSError as error:
        is_ours = error.filename is None or str(scratch) in str(error.filename)
        if is_ours and not isinstance(error, ConnectionError | TimeoutError):
            raise OSError(error.errno or errno.EIO, error.strerror or error, str(path)) from None
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """Remove what killed writers left in `folder`. No other writer may be at work there."""
    for leftover in folder.glob(_PARTIAL):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    # Python's buffers have no code for bfloat16, so each array is read as its bytes.
    as_bytes = {name: tensors[name].reshape(-1).view(np.uint8) for name in sorted(tensors)}
    return json.dumps({name: zlib.crc32(content.data) for name, content in as_bytes.items()})


def write_tensors(
    path: str | os.PathLike, kind: str, arrays: dict[str, Any], private: bool = False
) -> None:
    """Named arrays, with the file's kind, the format version and checksums."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"splinterjax": str(FORMAT_VERSION), "kind": kind, "crc32": _checksum(tensors)}
    with atomically(path, private) as partial:
        try:
            safetensors.numpy.save_file(tensors, partial, metadata)
        except safetensors.SafetensorError as error:
            if not (found := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None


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
