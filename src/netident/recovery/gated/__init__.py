"""Gated blocks, `down(g(gate(x)) * up(x))`, which are piecewise quadratic far from the origin."""

from netident.recovery.gated.candidates import gated_candidates

__all__ = ["gated_candidates"]
