"""The paper's experiments: its three figures, and what its schemes show to a server."""

from splinterjax.published.experiments.running import PARTS, Result, reproduce

__all__ = ["PARTS", "Result", "reproduce"]
