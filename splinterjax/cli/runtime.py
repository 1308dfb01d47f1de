"""JAX settings that suit a command, though a library must leave them alone."""

import contextlib
import os
from pathlib import Path

import jax


def reuse_compilations() -> None:
    """Keep compiled programs between runs, in the user's cache unless JAX was given a folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "splinterjax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def use_every_core() -> None:
    """Make each core a device, unless told otherwise. One decoy is too small to share out."""
    flagged = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not flagged and jax.config.values["jax_num_cpu_devices"] < 0:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):  # JAX has started, inside another program
            jax.config.update("jax_num_cpu_devices", cores)
