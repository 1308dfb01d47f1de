"""`contains` has moved to `lookup`."""

from splinterjax.tasks.lookup import contains

__all__ = ["contains"]
