"""Recovering a network from its values."""

from netident.recovery.driver import recover

__all__ = ["recover"]
