"""JAX settings that suit a command, though a library must leave them alone."""

import contextlib
import glob
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import jax

_CACHE_FAILURE = r"Error (?:reading|writing) persistent compilation cache entry for '(.+?)'"


def share_the_gpu() -> None:
    """Take a GPU's memory as it is needed. JAX would take most at once, from other commands."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _is_only_ours(folder: Path) -> bool:
    """Compiled programs are code, so nobody else may be able to put one there."""
    status = folder.stat()
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o22)


def _heal(folder: Path) -> None:
    """Delete a damaged program when JAX warns of it, since JAX never writes one again."""
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *where: Any, **options: Any) -> None:
        if not (found := re.match(_CACHE_FAILURE, str(message))):
            return show(message, *where, **options)
        for entry in folder.glob(f"{glob.escape(found[1])}-*"):
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.filterwarnings("always", _CACHE_FAILURE)
    warnings.showwarning = delete_or_show  # type: ignore[assignment]


def remember_programs() -> None:
    """Keep compiled programs in the user's cache, or in the folder that JAX was given."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    given = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if given is not None and (not given or "://" in given):
        return
    jax.config.update("jax_compilation_cache_dir", None)
    with contextlib.suppress(OSError, RuntimeError):
        home = os.environ.get("XDG_CACHE_HOME")
        folder = Path(given or Path(home or Path.home() / ".cache", "splinterjax"))
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_only_ours(folder):
            print(f"Not using the programs in {folder}: others can write there.", file=sys.stderr)
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        _heal(folder)


def use_every_core() -> None:
    """Make each core a device, unless told otherwise. One decoy is too small to share out."""
    flagged = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not flagged and jax.config.values["jax_num_cpu_devices"] < 0:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):  # JAX has started, inside another program
            jax.config.update("jax_num_cpu_devices", cores)
