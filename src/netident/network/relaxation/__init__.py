"""Linear bounds on networks over boxes, by substituting planes backwards (CROWN).

Several networks may share the inputs. A neuron that has a *partner* in an earlier one is bounded
through their difference, so that what the networks have in common cancels.

Any slopes give a valid bound, because each intercept is computed from its slopes. The float64
rounding of a backward pass is paid for in advance: see `JointLayer.rounding`.
"""
