"""What is redundant in a network, and what its function determines."""
