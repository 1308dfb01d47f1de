"""The former home of `zeros_like`."""

from splinterjax.schemes.messages import zeros_like

__all__ = ["zeros_like"]
