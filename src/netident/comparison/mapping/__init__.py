"""Searching for a neuron mapping that the checker accepts."""
