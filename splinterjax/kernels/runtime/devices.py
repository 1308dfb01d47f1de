"""The kinds of device that get their own tuned forms, and which one is being traced for."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from splinterjax.kernels.runtime.mosaic_support import supports_mosaic


class Device(enum.Enum):
    """`MOSAIC` is a GPU that may run Mosaic kernels. `GPU` is any other, and runs XLA's alone."""

    CPU = enum.auto()
    TPU = enum.auto()
    GPU = enum.auto()
    MOSAIC = enum.auto()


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


def _default_device() -> Any:
    chosen = jax.default_device.value
    return chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]


def kind_of(platform: str, devices: Sequence[Any]) -> Device:
    """The kind of a platform's `devices`, which are empty where nobody knows them yet."""
    if platform in ("cpu", "tpu"):
        return Device[platform.upper()]
    has_mosaic = platform in ("cuda", "gpu") and supports_mosaic(devices, _default_device())
    return Device.MOSAIC if has_mosaic else Device.GPU


def device() -> Device:
    """The device that is being traced for. Outside `dispatch`'s functions it is only a guess."""
    if is_device_known():
        return _traced_for.value
    default = _default_device()
    return kind_of(default.platform, default.client.devices())


def local_devices(kind: Device) -> list[Any]:
    """This process's devices of a kind. It has none if it only exports or compiles for them."""
    try:
        return jax.local_devices(backend="gpu" if kind is Device.MOSAIC else kind.name.lower())
    except RuntimeError:
        return []


def on_cpu() -> bool:
    """Whether `device()` is a CPU."""
    return device() is Device.CPU


def has_mosaic(array: jax.Array) -> bool:
    """Whether the tuned form that is being traced may give `array` to a Mosaic kernel."""
    return device() is Device.MOSAIC and array.dtype.itemsize == 4


def on_gpu() -> bool:
    """Whether `device()` is a GPU, with Mosaic or without."""
    return device() in (Device.GPU, Device.MOSAIC)
