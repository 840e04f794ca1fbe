"""Asking a function for values: counted, batched, checked and optionally logged."""

from netident.oracle.counting import BudgetSpent, Function, Oracle, OutOfTime

__all__ = ["BudgetSpent", "Function", "Oracle", "OutOfTime"]
