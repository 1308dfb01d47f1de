"""The old home of `splinterjax.core.names`."""

from splinterjax.core.names import counted, find_column, folded, listed

__all__ = ["counted", "find_column", "folded", "listed"]
