"""A live torch module as a whole model, from the ATen operators that a run of it dispatches."""
