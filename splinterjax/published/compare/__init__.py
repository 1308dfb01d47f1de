"""`fit_decoy` beside the paper's CPU method, and beside the best that NumPy and SciPy can do."""

from splinterjax.published.compare.methods import compare
from splinterjax.published.compare.report import Comparison, Timing

__all__ = ["Comparison", "Timing", "compare"]
