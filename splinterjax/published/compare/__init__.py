"""The paper's CPU method beside this library's, with one thing changed at a time."""

from splinterjax.published.compare.methods import compare
from splinterjax.published.compare.report import Comparison, Run

__all__ = ["Comparison", "Run", "compare"]
