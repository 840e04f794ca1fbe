"""Whether two networks compute the same function, and how their neurons correspond."""

from netident.alignment.dense import Alignment
from netident.comparison.checker.proof import Proof
from netident.comparison.dense.deciding import compare
from netident.comparison.verdict import Comparison, Verdict

__all__ = ["Alignment", "Comparison", "Proof", "Verdict", "compare"]
