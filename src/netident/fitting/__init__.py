"""Networks from tables of inputs and outputs."""

from netident.fitting.direct import grow_fit_prune, polish

__all__ = ["grow_fit_prune", "polish"]
