"""Smooth networks of any depth, with the layout unknown."""

from netident.recovery.deep_smooth.candidates import deep_smooth_candidates

__all__ = ["deep_smooth_candidates"]
