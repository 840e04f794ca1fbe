"""Comparing what users hand over: two files, folders or modules, or many of them at once."""

from netident.checkpoints.grouping import Grouping, group_files
from netident.checkpoints.outcome import CheckpointVerdict
from netident.checkpoints.routes import compare
from netident.checkpoints.weights import CheckpointComparison, compare_checkpoints

__all__ = [
    "CheckpointComparison",
    "CheckpointVerdict",
    "Grouping",
    "compare",
    "compare_checkpoints",
    "group_files",
]
