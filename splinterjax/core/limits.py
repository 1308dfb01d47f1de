"""Refusing, before it starts, a job that this machine cannot hold."""

import contextlib
import errno
import shutil
from pathlib import Path

import psutil
from rich.filesize import decimal

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_left() -> tuple[int, str]:
    """The bytes that this process can still take, and the limit that says so."""
    process = psutil.Process()
    used = process.memory_info()
    limits = {"this machine's memory": psutil.virtual_memory().total - used.rss}
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no container, or "max"
            limits["the container's limit"] = int(Path(file).read_text()) - used.rss
    if hasattr(process, "rlimit"):
        for flag, kind, held in (
            ("-v", psutil.RLIMIT_AS, used.vms),
            ("-d", psutil.RLIMIT_DATA, getattr(used, "data", used.rss)),
        ):
            if (cap := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits[f"`ulimit {flag}`"] = cap - held
    return min((max(left, 0), name) for name, left in limits.items())


def require_memory(needed: int, job: str, mend: str, limit: tuple[int, str] | None = None) -> None:
    """Refuse `job` if it needs more bytes than `limit` leaves, which defaults to `memory_left`."""
    left, name = limit or memory_left()
    if needed > left:
        raise ValueError(
            f"{job} needs about {decimal(needed)} of memory, and {name} leaves {decimal(left)}. "
            f"{mend}"
        )


def require_disk(needed: int, folder: Path) -> None:
    """Fail now, rather than when the disk is full."""
    if needed > (free := shutil.disk_usage(folder).free):
        cause = f"No space left on device for {decimal(needed)} of results ({decimal(free)} free)"
        raise OSError(errno.ENOSPC, cause, str(folder))
