"""Reports on what is redundant in a network."""
