"""Methods for one hidden layer."""
