"""The slow moves of close neurons, which a product of two matrices does not foresee.

Two close neurons can trade outgoing weights, and turn towards each other to make up for it. The
exact curvature of these few moves says how much longer a step along them must be.
"""

import numpy as np

from netident.arrays import Floats, Ints

_CLOSE, _MOST_PAIRS = 0.45, 150
"""The cosine from which a trade is slow, and as many pairs as cost less than a step."""
_SLOW = 0.5
"""Of the curvature that the preconditioner expects. The others converge well as they are."""
_FLATTEST = 1e-3
"""No move is lengthened more than by the inverse of this, since it is straight only so far."""


class Trades:
    """Each move changes one neuron's plane or its outgoing weights.

    Attributes:
        owners: That neuron, and `moves` the change to its row: plane, then outgoing weights.
        slopes, effects: Where the neuron is on, a move adds `slope @ x` times `effect`.
    """

    def __init__(self, planes: Floats, outgoing: Floats) -> None:
        units = planes / np.linalg.norm(planes, axis=1, keepdims=True)
        cosines = np.triu(np.abs(units @ units.T), 1)
        close = np.argwhere(cosines > _CLOSE)
        close = close[np.argsort(-cosines[tuple(close.T)])[:_MOST_PAIRS]]
        own, other = np.r_[close, close[:, ::-1]].T
        towards = units[other] - units[own] * np.sum(units[own] * units[other], axis=1)[:, None]
        takers, givers = np.r_[own, np.unique(own)], np.r_[other, np.unique(own)]
        self.owners: Ints = np.r_[own, takers]
        self.turns = np.arange(len(self.owners)) < len(own)
        self.slopes, self.effects = np.r_[towards, planes[takers]], outgoing[np.r_[own, givers]]
        turns = self.turns[:, None]
        self.moves = np.c_[self.slopes * turns, self.effects * ~turns]
        self.extra = np.zeros((len(self.owners),) * 2, planes.dtype)

    def weigh(self, exact: Floats, for_planes: Floats, for_outgoing: Floats) -> None:
        """From the Gram matrix of the moves' activations, and the two that are to be inverted."""
        from scipy.linalg import eigh

        if not len(self.owners):
            return
        among, moves = np.ix_(self.owners, self.owners), self.moves.astype(np.float64)
        effects = self.effects.astype(np.float64)
        expected = np.where(self.turns, for_planes[among], for_outgoing[among]) * (moves @ moves.T)
        ridge = np.diag(_FLATTEST * expected.diagonal() + 1e-30)
        shares, modes = eigh(exact * (effects @ effects.T) + ridge, expected + ridge)
        modes, shares = modes[:, shares < _SLOW], np.maximum(shares[shares < _SLOW], _FLATTEST)
        self.extra[:] = modes * (1 / shares - 1) @ modes.T

    def lengthen(self, step: Floats, gradient: Floats) -> None:
        """Add to a preconditioned gradient, in place."""
        pulls = np.sum(gradient[self.owners] * self.moves, axis=1)
        np.add.at(step, self.owners, (self.extra @ pulls)[:, None] * self.moves)
