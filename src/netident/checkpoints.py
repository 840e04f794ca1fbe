"""The documented home of the calls that take checkpoint files."""

from netident.comparison.weights import CheckpointComparison, compare_checkpoints
from netident.routing import Grouping, group_files

__all__ = ["CheckpointComparison", "Grouping", "compare_checkpoints", "group_files"]
