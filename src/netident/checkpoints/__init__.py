"""Comparing files: a pair of models, two large checkpoints, or many models at once."""

from netident.checkpoints.blocks import CheckpointComparison, compare_checkpoints
from netident.checkpoints.grouping import Grouping, group_files
from netident.checkpoints.outcome import Outcome

__all__ = ["CheckpointComparison", "Grouping", "Outcome", "compare_checkpoints", "group_files"]
