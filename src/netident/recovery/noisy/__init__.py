"""One ReLU layer from float32, rounded or noisy answers."""

from netident.recovery.noisy.rounds import noisy_candidates

__all__ = ["noisy_candidates"]
