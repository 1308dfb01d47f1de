"""The device that a program is traced for."""

import jax


def on_cpu() -> bool:
    """Whether programs traced now will run on a CPU by default."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) == "cpu"
