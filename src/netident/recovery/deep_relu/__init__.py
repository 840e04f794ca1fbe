"""Deep ReLU and leaky ReLU networks, recovered by tracing the surfaces where neurons switch."""

from netident.recovery.deep_relu.candidates import deep_relu_candidates

__all__ = ["deep_relu_candidates"]
