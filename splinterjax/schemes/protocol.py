"""The three steps that every scheme shares, and what a task may assume of a server."""

import abc
import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, runtime_checkable

from jax import Array

from splinterjax.keys import bind_key
from splinterjax.schemes.messages import Limits, Message, OutdatedError, Request

Info = TypeVar("Info")
P = ParamSpec("P")
R = TypeVar("R")

_RETRIES = 4


class Secret(abc.ABC):
    """What the client keeps between `splint` and `unsplint`."""

    @abc.abstractmethod
    def unsplint(self, reply: Any) -> Array:
        """Check the reply and reassemble the result."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(<hidden>)"


@runtime_checkable
class Server(Protocol):
    """Anything that answers splinters, in this process or on another machine.

    One that bounds its requests also has `limits`, which `limits_of` reads.
    """

    @property
    def info(self) -> Any:
        """The public description of what it holds, or a tuple of them if it holds several."""

    def respond(self, key: Array, splinters: Any) -> Any:
        """Answer splinters. A remote server ignores `key` and uses its own.

        Args:
            key: The server's `secret_key`.
            splinters: The client's request.
        """


def select_info(info: Any, kind: type[Info]) -> Info:
    """The description of type `kind` within a server's `info`."""
    held = info if isinstance(info, tuple) else (info,)
    for candidate in held:
        if isinstance(candidate, kind):
            return candidate
    names = ", ".join(type(candidate).__name__ for candidate in held)
    raise TypeError(f"This needs a server's `info` of type {kind.__name__}, but got {names}.")


def server_info(server: Server, kind: type[Info]) -> Info:
    """What a task needs to know of `server`, or an error if it holds no such thing."""
    return select_info(_require_server(server).info, kind)


def limits_of(server: Server) -> Limits | None:
    """The most that one request to `server` may ask, or None if it takes any size."""
    return getattr(server, "limits", None)


def _require_server(server: Any) -> Server:
    # Not `info`, which a remote server would fetch.
    if not hasattr(server, "respond"):
        raise TypeError(
            f"Expected a server, such as Database.from_records(...), not {type(server).__name__}."
        )
    return server


def again_if_outdated(task: Callable[P, R]) -> Callable[P, R]:
    """`task`, run again if the server's data changed after the task had read its `info`."""

    @functools.wraps(task)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for _ in range(_RETRIES):
            with contextlib.suppress(OutdatedError):
                return task(*args, **kwargs)
        return task(*args, **kwargs)

    return call


def respond(key: Array, server: Server, splinters: Request) -> Message:
    """The server's step: compute on splinters.

    Args:
        key: A `secret_key` of the server's own, which the client never sees.
        server: What the server holds, such as a `Database`.
        splinters: What the client sent.

    Returns:
        The reply, for `unsplint`.
    """
    return _require_server(server).respond(key, splinters)


def ask(key: Array, server: Server, splinters: Any) -> Any:
    """`respond` for a task, which derives an in-process server's key from the caller's."""
    return respond(bind_key(key, "in-process server"), server, splinters)


def unsplint(secret: Secret, reply: Message) -> Array:
    """The client's last step: put the result together.

    Args:
        secret: What the client kept when it made the splinters.
        reply: The server's answer to those splinters.

    Returns:
        The result, such as scores of shape (..., count).

    Raises:
        ValueError: The reply is damaged, or answers other splinters. Under `jit` the result is NaN.
    """
    if not isinstance(secret, Secret):
        raise TypeError(
            f"`secret` must be the second result of a splint, not {type(secret).__name__}."
        )
    return secret.unsplint(reply)
