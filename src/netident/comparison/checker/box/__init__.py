"""Claims on a box, proved by branch and bound.

An `Objective` turns a claim into *cases*, each a number that must be at most a goal everywhere in
the box. The proof's neuron mapping only says which differences are worth bounding: the bounds
hold whatever it claims.
"""
