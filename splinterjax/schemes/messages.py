"""What every message knows of itself, so that a service needs to know no scheme."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from splinterjax.core.pytrees import pytree, static

# Set items and real-valued splinters are far smaller than queries, so a batch holds more of them.
SMALL_SLOTS = 32


class LimitError(ValueError):
    """A request is past one of the server's stated limits."""


class OutdatedError(ValueError):
    """A request cannot be answered, since the data has changed. One from a newer `info` can."""


class ContentError(ValueError):
    """A reply failed a check that depends on what was privately asked.

    The server must not learn of it. So a task raises this only after its last request, and a
    caller with more requests to send sends them first.
    """

    query: int | None = None  # the first that failed, which the message shows as {query}

    def __str__(self) -> str:
        return super().__str__().replace("{query}", str(self.query))


class NotAllowedError(PermissionError, ValueError):
    """A request is of a kind that the owner of the data has not allowed."""


class Traffic(NamedTuple):
    """The bytes that one call moves.

    Attributes:
        up: The bytes of the splinters.
        down: The bytes of the reply.
    """

    up: int
    down: int

    @property
    def total(self) -> int:
        """Both ways together."""
        return self.up + self.down


@pytree
class Limits:
    """The most bytes of arrays in a request or a reply, slots in a batch, and rows in a matrix."""

    body: int = static(default=2**29)
    batch: int = static(default=4096)
    matrix: int = static(default=4096)

    def longest_batch(self, most: int, traffic: Callable[[int], Traffic]) -> int:
        """A batch of up to `most` whose bytes each way, by `traffic`, fit in a body."""
        while most > 1 and max(traffic(most)) > self.body:
            most //= 2
        return most


class Message:
    """A dataclass pytree that travels between a client and a server."""

    def require_valid(self) -> None:
        """Refuse values that no honest sender has. Whatever comes off the wire must pass."""
        floats = [leaf for leaf in jax.tree.leaves(self) if leaf.dtype.kind == "f"]
        if not all(np.isfinite(leaf).all() for leaf in floats):
            raise ValueError(f"{type(self).__name__} holds NaN or infinity, and must be finite.")


class Request(Message, abc.ABC):
    """Splinters, or anything else that a server answers. `operation` says which `Info` does."""

    operation: str
    # How many of its slots count as one query towards the limit on a batch.
    slots_per_query: ClassVar[int] = 1

    @property
    @abc.abstractmethod
    def slots(self) -> int:
        """How many answers the reply holds, which is what a budget counts."""

    def require_within(self, limits: Limits) -> None:
        """Refuse, from shapes alone, more work than a service takes at once."""
        require_at_most(self.slots, self.slots_per_query * limits.batch, "The batch", "max_batch")

    def answer_padded(self, respond: Callable[[Any], Any], expected: Any) -> Any:
        """The reply, of the `expected` shapes, from calls of `respond` that have few shapes.

        XLA compiles and keeps one program for each shape. So a service pads a request to the next
        of a few sizes, and cuts the padding's answers from the reply.
        """
        return respond(self)


class Info(Message, abc.ABC):
    """What a server publishes about one thing that it holds."""

    requests: ClassVar[tuple[type[Request], ...]]
    operations: ClassVar[tuple[str, ...]]
    # The count of a budget to which its requests' slots are charged.
    account: ClassVar[str] = "queries"

    @abc.abstractmethod
    def reply_like(self, request: Any) -> Any:
        """The reply, with shapes and types for leaves; an error if `request` gets none."""

    @abc.abstractmethod
    def examples(self) -> list[Request]:
        """The smallest request of each kind, with shapes and types for leaves, to warm up on."""


@functools.lru_cache(maxsize=4096)
def leaf_like(*shape: int, dtype: Any = np.uint32) -> Any:
    """A shape and a type, which stand for one of a message's arrays."""
    return jax.ShapeDtypeStruct(shape, dtype)


def zeros_like(message: Any) -> Any:
    """A message to fill in, from one whose leaves are shapes and types."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), message)


def size_of(message: Any) -> int:
    """The bytes of a message's arrays, which may be mere shapes and types."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(message))


def require_at_most(amount: int, limit: int, subject: str, option: str) -> None:
    """Refuse an amount past a limit, and name the option that sets it."""
    if amount > limit:
        raise LimitError(
            f"{subject} is {amount:,}, over the server's limit of {limit:,}. "
            f"Send less at a time, or have the operator raise `{option}`."
        )


def require_like(message: Any, expected: Any, name: str) -> None:
    """Refuse a message unless its class, static fields, shapes and types are those expected."""

    def form(value: Any) -> Any:
        is_array = hasattr(value, "shape") and hasattr(value, "dtype")
        return (value.dtype, value.shape) if is_array else (type(value), value)

    def describe(value: Any) -> str:
        kind, detail = form(value)
        return f"{kind}{list(detail)}" if kind is not type(value) else repr(value)[:40]

    if type(message) is not type(expected):
        raise TypeError(
            f"`{name}` must be {type(expected).__name__}, not {type(message).__name__}."
        )
    for field in dataclasses.fields(expected):
        pair = getattr(message, field.name), getattr(expected, field.name)
        if form(pair[0]) != form(pair[1]):
            found, wanted = map(describe, pair)
            raise ValueError(
                f"`{name}.{field.name}` must be {wanted}, not {found}. Splinters are made from "
                "the `info` of the server that answers them, and a batch of them needs jax.vmap."
            )
