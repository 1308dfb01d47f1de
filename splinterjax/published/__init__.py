"""The paper's constructions as printed, for research. They leak, and are never a default."""

from splinterjax.published.em import SampleState, modified_em

__all__ = ["SampleState", "modified_em"]
