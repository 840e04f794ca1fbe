"""A diff of two sets of tensors, for weights that come without a graph."""

from netident.comparison.weights.diffing import CheckpointComparison, compare_checkpoints

__all__ = ["CheckpointComparison", "compare_checkpoints"]
