"""Bounding the requests and the bytes that a server has taken on."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from fastapi import HTTPException


class Allowance:
    """A quantity shared among tokens, of which no one token gets more than half."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._held: Counter[int] = Counter()

    @contextlib.contextmanager
    def hold(self, token: int, amount: int) -> Iterator[None]:
        """Take `amount` for a while, or refuse at once. Only the event loop may call this."""
        if 2 * (self._held[token] + amount) > self._total:
            detail = "This token has too many requests under way. Try again shortly."
            raise HTTPException(429, detail, {"Retry-After": "1"})
        if self._held.total() + amount > self._total:
            raise HTTPException(503, "The server is busy. Try again shortly.", {"Retry-After": "1"})
        self._held[token] += amount
        try:
            yield
        finally:
            self._held[token] -= amount
