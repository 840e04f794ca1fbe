"""Comparing whole models, by running both with a free value for every unit."""

from netident.comparison.whole.deciding import compare_whole
from netident.comparison.whole.explaining import FirstDifference
from netident.comparison.whole.judging import Stage
from netident.comparison.whole.proof import WholeProof, load_proof
from netident.comparison.whole.result import WholeComparison

__all__ = [
    "FirstDifference",
    "Stage",
    "WholeComparison",
    "WholeProof",
    "compare_whole",
    "load_proof",
]
