"""Measuring what each party can learn. Needs the `audit` extra.

The single reconstruction methods are in `audit.leaks` and `audit.recovery`.
"""

from splinterjax.audit.leaks import LeakReport, audit_leaks, classifier_test, label_test
from splinterjax.audit.recovery import BudgetReport, audit_budget

__all__ = [
    "BudgetReport",
    "LeakReport",
    "audit_budget",
    "audit_leaks",
    "classifier_test",
    "label_test",
]
