"""Asking a function for values: counted, batched, checked and optionally logged."""

from netident.oracle.counting import BlackBox, BudgetSpent, Oracle, OutOfTime

__all__ = ["BlackBox", "BudgetSpent", "Oracle", "OutOfTime"]
