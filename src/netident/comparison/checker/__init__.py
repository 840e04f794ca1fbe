"""The proof checker. It takes two networks and a neuron mapping, and searches for nothing.

Both networks are rewritten over one set of *atoms*: the inputs, the constant 1, and the values of
the neurons that the mapping leaves standing. Every preactivation is then an affine form in the
atoms, plus an error that is bounded as the rewriting goes. If the outputs end as the same forms,
the networks agree on all inputs to within that error.
"""
