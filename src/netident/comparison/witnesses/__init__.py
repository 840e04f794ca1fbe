"""Searching for an input at which two dense networks differ, and confirming it."""
