"""Finding the order, signs and scales that bring one whole model's tensors closest to another's."""
