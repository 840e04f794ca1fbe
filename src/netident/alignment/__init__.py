"""Rearranging one network to sit closest to another, with its function unchanged."""
