"""Messages as safetensors files: arrays are the tensors, and all else is one entry of metadata.

A message is a dataclass pytree. Only the classes that the receiver expects are ever built.
"""

import dataclasses
import json
import typing
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from splinterjax.schemes.messages import Message

VERSION = 2
MEDIA_TYPE = "application/octet-stream"
# The most that a body holds beside its arrays.
FRAME_BYTES = 4096

_ENTRY = "splinterjax"
_DTYPES = {"BOOL": "?", "F32": "<f4", "F64": "<f8"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}
_MOST_AXES = 16
_COUNT = typing.Annotated[int, msgspec.Meta(ge=0, lt=2**48)]


def encode(message: Any) -> bytes:
    """The body that carries `message`. Equal messages give equal bytes."""
    tensors: dict[str, np.ndarray] = {}

    def describe(node: Any, prefix: str) -> dict[str, Any]:
        described = {"type": type(node).__name__}
        for field in dataclasses.fields(node):
            value = getattr(node, field.name)
            if field.metadata.get("static"):
                described[field.name] = value
            elif dataclasses.is_dataclass(value):
                described[field.name] = describe(value, f"{prefix}{field.name}.")  # type: ignore
            elif value is not None:
                tensors[prefix + field.name] = np.asarray(value, order="C")
        return described

    # One entry, because safetensors writes several in no fixed order.
    entry = json.dumps({"version": VERSION, "message": describe(message, "")})
    return safetensors.numpy.save(tensors, {_ENTRY: entry})


def decode(body: bytes, kinds: Iterable[type]) -> Any:
    """The message in `body`, one of `kinds`, with NumPy leaves. Any fault is a `ValueError`."""
    described = _read_header(body)
    try:
        stored = dict(safetensors.deserialize(body))
    except safetensors.SafetensorError as error:
        raise ValueError(f"The body is truncated, or not valid safetensors: {error}.") from None
    message = _build(described, list(kinds), stored, "")
    if stored:
        raise ValueError(f"{type(message).__name__} has no tensor {_quote(min(stored))}.")
    return message


def _quote(value: Any) -> str:
    return ascii(value)[:40]


def _read_header(body: bytes) -> Any:
    length = int.from_bytes(body[:8], "little")
    if 8 + length > FRAME_BYTES:
        raise ValueError(f"The body is not safetensors with a header of under {FRAME_BYTES} bytes.")
    if len(body) < 8 + length:
        raise ValueError(f"The body is truncated: its {len(body)} bytes end within the header.")
    try:
        # safetensors returns metadata only for files on disk.
        entry = json.loads(json.loads(body[8 : 8 + length])["__metadata__"][_ENTRY])
        version, described = entry["version"], entry.get("message")
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError("The body's header holds no splinterjax protocol version.") from None
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"The body has protocol version {_quote(version)}, where {VERSION} is expected. "
            "Use the same release of splinterjax on both sides."
        )
    return described


def _build(described: Any, kinds: list[Any], stored: dict[str, Any], prefix: str) -> Any:
    name = described.pop("type", None) if isinstance(described, dict) else None
    kind = next((kind for kind in kinds if kind.__name__ == name), None)
    if kind is None:
        names = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"The body must hold a message of type {names}, not {_quote(name)}.")
    values = {}
    for field in dataclasses.fields(kind):
        path, options = prefix + field.name, typing.get_args(field.type) or (field.type,)
        if field.metadata.get("static"):
            values[field.name] = _static(described.pop(field.name, None), field.type, path)
        elif type(None) in options and field.name not in described and path not in stored:
            values[field.name] = None
        elif nested := list(filter(dataclasses.is_dataclass, options)):
            values[field.name] = _build(described.pop(field.name, None), nested, stored, path + ".")
        else:
            values[field.name] = _tensor(stored.pop(path, None), path)
    if described:
        raise ValueError(f"{name} has no field {_quote(min(described))}.")
    message = kind(**values)
    if isinstance(message, Message):
        message.require_valid()
    return message


def _static(value: Any, kind: Any, path: str) -> Any:
    try:
        return msgspec.convert(value, _COUNT if kind is int else kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"`{path}` cannot be {_quote(value)}. {error}.") from None


def _tensor(stored: Any, path: str) -> np.ndarray:
    if stored is None:
        raise ValueError(f"The body lacks the tensor `{path}`.")
    dtype, shape = stored["dtype"], stored["shape"]
    if dtype not in _DTYPES:
        raise ValueError(f"`{path}` has type {dtype}, which no message uses.")
    if len(shape) > _MOST_AXES:
        raise ValueError(f"`{path}` has {len(shape)} axes, over the limit of {_MOST_AXES}.")
    return np.frombuffer(stored["data"], _DTYPES[dtype]).reshape(shape)
