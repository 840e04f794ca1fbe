"""Running a model on symbols, which collapses each run of affine operations into one layer."""

from netident.formats.tracing.signal import MixedSamplesError, NotAffineError, Signal, Traced
from netident.formats.tracing.tracer import Tracer

__all__ = ["MixedSamplesError", "NotAffineError", "Signal", "Traced", "Tracer"]
