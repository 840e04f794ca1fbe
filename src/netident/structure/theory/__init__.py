"""What the theorems say about a network: whether it is identifiable, and how narrow it can be."""
