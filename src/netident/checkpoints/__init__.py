"""Comparing files: a pair of models, two large checkpoints, or many models at once."""

from netident.checkpoints.grouping import Grouping, group_files
from netident.checkpoints.outcome import Outcome
from netident.checkpoints.weights import CheckpointComparison, compare_checkpoints

__all__ = ["CheckpointComparison", "Grouping", "Outcome", "compare_checkpoints", "group_files"]
