"""JAX settings that suit a command, though a library must leave them alone."""

import contextlib
import os
from pathlib import Path

import jax


def remember_programs() -> None:
    """Keep compiled programs in the user's cache, unless it is read-only or JAX has another."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "splinterjax")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))


def use_every_core() -> None:
    """Make each core a device, unless told otherwise. One decoy is too small to share out."""
    flagged = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not flagged and jax.config.values["jax_num_cpu_devices"] < 0:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):  # JAX has started, inside another program
            jax.config.update("jax_num_cpu_devices", cores)
