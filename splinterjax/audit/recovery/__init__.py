"""How few queries give a database away, measured against a simulated server."""

from splinterjax.audit.recovery.algebraic import fourier, vandermonde
from splinterjax.audit.recovery.aligned import sum_alignment, sum_and_difference, triplets
from splinterjax.audit.recovery.attempts import Attempt, attempt, scaled
from splinterjax.audit.recovery.bounds import (
    lower_bound,
    paper_bound,
    proof_constants,
    signal_to_noise,
)
from splinterjax.audit.recovery.budget import audit_budget
from splinterjax.audit.recovery.denoise import grid_likelihood, minimum_distance
from splinterjax.audit.recovery.joint import joint_fit
from splinterjax.audit.recovery.labelled import (
    basis_pursuit,
    least_squares,
    packing,
    sparse_recovery,
    subspace_pursuit,
)
from splinterjax.audit.recovery.oracle import Oracle
from splinterjax.audit.recovery.report import BudgetReport, Finding

__all__ = [
    "Attempt", "BudgetReport", "Finding", "Oracle", "attempt", "audit_budget", "basis_pursuit",
    "fourier", "grid_likelihood", "joint_fit", "least_squares", "lower_bound", "minimum_distance",
    "packing", "paper_bound", "proof_constants", "scaled", "signal_to_noise", "sparse_recovery",
    "subspace_pursuit", "sum_alignment", "sum_and_difference", "triplets", "vandermonde",
]  # fmt: skip
