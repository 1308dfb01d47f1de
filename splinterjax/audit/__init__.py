"""Measuring what each party can learn. Needs the `audit` extra."""

from splinterjax.audit.recovery import BudgetReport, audit_budget

__all__ = ["BudgetReport", "audit_budget"]
