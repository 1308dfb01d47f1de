"""`retrieve` has moved to `lookup`."""

from splinterjax.tasks.lookup import retrieve

__all__ = ["retrieve"]
