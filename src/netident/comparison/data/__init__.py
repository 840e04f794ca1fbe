"""Comparing two models on the user's own inputs, each run as it would be deployed."""

from netident.comparison.data.deciding import compare_on_data
from netident.comparison.data.result import DataComparison, LayerError, RowGap

__all__ = ["DataComparison", "LayerError", "RowGap", "compare_on_data"]
