"""The kinds of device that get their own tuned forms, and which one is being traced for."""

import contextlib
import enum
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax

MOSAIC_SETTING = "SPLINTERJAX_MOSAIC"


class Device(enum.Enum):
    """`HOPPER` is a GPU that may run Mosaic kernels. `GPU` is any other, and runs XLA's alone."""

    CPU = enum.auto()
    TPU = enum.auto()
    GPU = enum.auto()
    HOPPER = enum.auto()


# Unlike a plain variable, this is part of the key of `jax.jit`'s caches.
_traced_for = jax.make_user_context(None)


@contextlib.contextmanager
def tracing_for(kind: Device | None) -> Iterator[None]:
    """Make `device()` return `kind`, or with None guess again."""
    # Lowering always names a mesh, if only the empty one. So must this, to share its traces.
    with _traced_for(kind), jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()):
        yield


def is_device_known() -> bool:
    """Whether this is inside `tracing_for`."""
    return _traced_for.value is not None


def kind_of(platform: str, devices: Sequence[Any]) -> Device:
    """The kind of a platform's `devices`, which are empty where nobody knows them yet.

    A Mosaic kernel aborts the process on a GPU older than Hopper, so any doubt means `GPU`.
    """
    if platform in ("cpu", "tpu"):
        return Device[platform.upper()]
    majors = [str(getattr(each, "compute_capability", "")).partition(".")[0] for each in devices]
    is_recent = majors and all(major.isdigit() and int(major) >= 9 for major in majors)
    is_allowed = platform in ("cuda", "gpu") and os.environ.get(MOSAIC_SETTING) != "0"
    return Device.HOPPER if is_recent and is_allowed else Device.GPU


def device() -> Device:
    """The device that is being traced for. Outside `dispatch`'s functions it is only a guess."""
    if is_device_known():
        return _traced_for.value
    chosen = jax.default_device.value or jax.default_backend()
    platform = getattr(chosen, "platform", chosen)
    return kind_of(platform, jax.devices(platform))


def on_cpu() -> bool:
    """Whether `device()` is a CPU."""
    return device() is Device.CPU


def on_gpu() -> bool:
    """Whether `device()` is a GPU of any age."""
    return device() in (Device.GPU, Device.HOPPER)
