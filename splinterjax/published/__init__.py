"""The paper's constructions as printed, for research. They leak, and are never a default."""

from splinterjax.published.em import SampleState, init_modified_em, modified_em, step_modified_em
from splinterjax.published.matrix import splint_matrix
from splinterjax.published.merit import (
    condition_number,
    convexity_condition,
    log2_guessing_odds,
    log10_sample_bound,
    mixture_moments,
    pinsker_bound,
)
from splinterjax.published.vectors import DecoySplinters, GaussianSplinters, MixtureSplinters

__all__ = [
    "DecoySplinters",
    "GaussianSplinters",
    "MixtureSplinters",
    "SampleState",
    "condition_number",
    "convexity_condition",
    "init_modified_em",
    "log2_guessing_odds",
    "log10_sample_bound",
    "mixture_moments",
    "modified_em",
    "pinsker_bound",
    "splint_matrix",
    "step_modified_em",
]
