"""Rewrites that make a dense network smaller, with a bound on how far they move its outputs."""
