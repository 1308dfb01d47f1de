"""The former place of `splinterjax.decoys.runs.costs`."""

from splinterjax.decoys.runs.costs import Size, require_working_memory

__all__ = ["Size", "require_working_memory"]
