"""Keeping compiled programs between runs, since compiling is most of a short command's time."""

import contextlib
import os
from pathlib import Path

import jax


def remember_programs() -> None:
    """Use the user's cache folder, unless JAX has been told of another or it is read-only."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "splinterjax")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
