"""Recovering a network from its values."""
