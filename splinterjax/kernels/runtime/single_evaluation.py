"""The guard that makes hashing and encryption see the same bits. It is for privacy, not speed."""

from typing import TypeVar

from splinterjax.kernels.runtime.tiles import through_idle_loop

T = TypeVar("T")


def evaluated_once(values: T) -> T:
    """`values`, computed a single time for all of their uses, on every device.

    XLA may copy a computation into each of its uses, and the copies can round differently. A key
    bound to one copy could then encrypt two messages, which would show their difference.
    """
    return through_idle_loop(values)
