"""Bounding the requests and the bytes that a server has taken on."""

import contextlib
from collections import Counter
from collections.abc import Iterator


class RefusalError(Exception):
    """An HTTP status, and the cause to tell the client."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class Allowance:
    """A quantity shared among tokens, of which no one token gets more than half."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._held: Counter[int] = Counter()

    @contextlib.contextmanager
    def hold(self, token: int, amount: int) -> Iterator[None]:
        """Take `amount` for a while, or refuse at once. Only the event loop may call this."""
        if 2 * (self._held[token] + amount) > self._total:
            raise RefusalError(
                429, "This token has too many requests under way. Try again shortly."
            )
        if self._held.total() + amount > self._total:
            raise RefusalError(503, "The server is busy. Try again shortly.")
        self._held[token] += amount
        try:
            yield
        finally:
            self._held[token] -= amount
