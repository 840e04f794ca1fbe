"""Networks that agree on given points and differ elsewhere."""
