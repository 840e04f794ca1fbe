"""Whether two networks compute the same function, and how their neurons correspond."""

from netident.comparison.alignment import Alignment, align

__all__ = ["Alignment", "align"]
