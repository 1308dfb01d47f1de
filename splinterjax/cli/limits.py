"""The old home of `splinterjax.core.limits`."""

from splinterjax.core.limits import memory_left, require_disk, require_memory

__all__ = ["memory_left", "require_disk", "require_memory"]
