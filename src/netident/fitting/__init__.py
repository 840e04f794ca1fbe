"""Networks from tables of inputs and outputs. The estimator is in `netident.fitting.estimator`."""

from netident.fitting.direct import grow_fit_prune, polish
from netident.fitting.result import Fit
from netident.fitting.table_fit import fit

__all__ = ["Fit", "fit", "grow_fit_prune", "polish"]
