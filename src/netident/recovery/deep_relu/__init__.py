"""Deep ReLU and leaky ReLU networks, recovered by tracing the surfaces where neurons switch.

The thresholds in this package were tuned on the networks of the benchmarks. Each says what it
guards against. They steer the search and the error bounds; only the final check grants a success.
"""

from netident.recovery.deep_relu.candidates import deep_relu_candidates

__all__ = ["deep_relu_candidates"]
