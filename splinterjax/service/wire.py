"""Messages as safetensors files: arrays are the tensors, and all else is one entry of metadata.

A message is a dataclass pytree. Only the classes that the receiver expects are ever built.
"""

import dataclasses
import functools
import hashlib
import logging
import typing
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from splinterjax.schemes.messages import Message

# State folders keep each table's `Encoding` as a message, so a new version must migrate those.
VERSION = 3
MEDIA_TYPE = "application/octet-stream"
# The most that a body holds beside its arrays.
FRAME_BYTES = 4096
REPLACED = "The server's data has been built anew, so indices may mean others. Connect again."

log = logging.getLogger("splinterjax.service")

_ENTRY = "splinterjax"
_DTYPES = {"BOOL": "?", "F32": "<f4", "F64": "<f8"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}
_MOST_AXES = 16
_PIECE_BYTES = 2**20
_COUNT = typing.Annotated[int, msgspec.Meta(ge=0, lt=2**48)]


class _Header(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__")


class _Entry(msgspec.Struct):
    version: int
    message: Any


def pieces_of(body: bytes) -> Iterator[bytes]:
    """A body as it is written to a socket."""
    return (body[start : start + _PIECE_BYTES] for start in range(0, len(body), _PIECE_BYTES))


def tag_of(description: bytes) -> str:
    """What a client sends as If-None-Match, to ask whether a description has changed."""
    return f'"{hashlib.sha256(description).hexdigest()}"'


def _is_static(field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata.get("static"))


def _options(field: dataclasses.Field[Any]) -> tuple[Any, ...]:
    return typing.get_args(field.type) or (field.type,)


def _nested(field: dataclasses.Field[Any]) -> Any:
    """The class of the message that a field holds, if it holds one."""
    return (
        None if _is_static(field) else next(filter(dataclasses.is_dataclass, _options(field)), None)
    )


@functools.cache
def _schema(kind: Any) -> Any:
    """What msgspec accepts as the description of a message: all but its arrays."""
    fields: list[Any] = []
    for field in dataclasses.fields(kind):
        if _is_static(field):
            fields.append((field.name, _COUNT if field.type is int else field.type))
        elif nested := _nested(field):
            is_optional = type(None) in _options(field)
            fields.append((field.name, _schema(nested) | None if is_optional else _schema(nested)))
    return msgspec.defstruct(kind.__name__, fields, tag=True, forbid_unknown_fields=True)


def encode(message: Any) -> bytes:
    """The body that carries `message`. Equal messages give equal bytes."""
    tensors: dict[str, np.ndarray] = {}

    def describe(node: Any, prefix: str) -> dict[str, Any]:
        described: dict[str, Any] = {"type": type(node).__name__}
        for field in dataclasses.fields(node):
            value = getattr(node, field.name)
            if _is_static(field):
                described[field.name] = value
            elif _nested(field):
                described[field.name] = value and describe(value, f"{prefix}{field.name}.")
            elif value is not None:
                tensors[prefix + field.name] = np.asarray(value, order="C")
        return described

    # One entry, because safetensors writes several in no fixed order.
    entry = msgspec.json.encode(_Entry(VERSION, describe(message, "")))
    return safetensors.numpy.save(tensors, {_ENTRY: entry.decode()})


def decode(body: bytes, kinds: Iterable[type]) -> Any:
    """The message in `body`, one of `kinds`, with NumPy leaves. Any fault is a `ValueError`."""
    described, named = _read_header(body), {kind.__name__: kind for kind in kinds}
    name = described.get("type") if isinstance(described, dict) else None
    if not isinstance(name, str) or name not in named:
        names = " or ".join(named)
        raise ValueError(f"The body must hold a message of type {names}, not {_quote(name)}.")
    try:
        fields = msgspec.convert(described, _schema(named[name]))
        stored = dict(safetensors.deserialize(body))
    except msgspec.ValidationError as error:
        raise ValueError(f"The body holds no valid {name}. {_quote(str(error), 200)}.") from None
    except safetensors.SafetensorError as error:
        raise ValueError(f"The body is truncated, or not valid safetensors: {error}.") from None
    message = _build(named[name], fields, stored, "")
    if stored:
        raise ValueError(f"{name} has no tensor {_quote(min(stored))}.")
    return message


def _quote(value: Any, length: int = 40) -> str:
    return ascii(value)[:length]


def _read_header(body: bytes) -> Any:
    length = int.from_bytes(body[:8], "little")
    if 8 + length > FRAME_BYTES:
        raise ValueError(f"The body is not safetensors with a header of under {FRAME_BYTES} bytes.")
    if len(body) < 8 + length:
        raise ValueError(f"The body is truncated: its {len(body)} bytes end within the header.")
    try:
        # safetensors returns metadata only for files on disk.
        header = msgspec.json.decode(body[8 : 8 + length], type=_Header)
        entry = msgspec.json.decode(header.metadata[_ENTRY], type=_Entry)
    except (ValueError, KeyError, RecursionError):
        raise ValueError("The body's header holds no splinterjax protocol version.") from None
    if entry.version != VERSION:
        raise ValueError(
            f"The body has protocol version {entry.version}, where {VERSION} is expected. "
            "Use the same release of splinterjax on both sides."
        )
    return entry.message


def _build(kind: Any, described: Any, stored: dict[str, Any], prefix: str) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        path = prefix + field.name
        if _is_static(field):
            value = getattr(described, field.name)
        elif nested := _nested(field):
            inner = getattr(described, field.name)
            value = inner and _build(nested, inner, stored, f"{path}.")
        elif path not in stored and type(None) in _options(field):
            value = None
        else:
            value = _tensor(stored.pop(path, None), path)
        values[field.name] = value
    message = kind(**values)
    if isinstance(message, Message):
        message.require_valid()
    return message


def _tensor(stored: Any, path: str) -> np.ndarray:
    if stored is None:
        raise ValueError(f"The body lacks the tensor `{path}`.")
    dtype, shape = stored["dtype"], stored["shape"]
    if dtype not in _DTYPES:
        raise ValueError(f"`{path}` has type {dtype}, which no message uses.")
    if len(shape) > _MOST_AXES:
        raise ValueError(f"`{path}` has {len(shape)} axes, over the limit of {_MOST_AXES}.")
    return np.frombuffer(stored["data"], _DTYPES[dtype]).reshape(shape)
