"""Measuring what each party can learn, and how good synthetic rows are.

It needs the `audit` extra. The single reconstruction methods are in
`audit.leaks` and `audit.recovery`.
"""

from splinterjax.audit.leaks import LeakReport, audit_leaks, classifier_test, label_test
from splinterjax.audit.recovery import BudgetReport, audit_budget
from splinterjax.audit.tables import TableReport, score_table

__all__ = [
    "BudgetReport",
    "LeakReport",
    "TableReport",
    "audit_budget",
    "audit_leaks",
    "classifier_test",
    "label_test",
    "score_table",
]
