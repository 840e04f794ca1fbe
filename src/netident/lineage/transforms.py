"""Telling a standard transform, which unrelated models may both hold, from learned weights."""

import numpy as np

from netident.arrays import Floats
from netident.model import Interpreter, Node, Op, Program

_ROWS_READ = 16
"""Spread over the matrix. They give over a hundred pairs."""
_TIE = 0.01
"""Of the mean gap between the sizes of a unit's weights. Learned ones are this close once in 40."""
_TIED_SHARE = 0.4
"""In a cosine transform half of a unit's weights repeat another's size, and in others more."""
_ORTHOGONAL = 0.1
"""Of the cosine between random rows. Quantised weights tie too, but are not orthogonal."""


def weights_by_unit(program: Program, product: Node) -> Floats:
    """Of a product with stored weights, one row for each of its results."""
    stored = next(x for x in product.operands if not program.nodes[x].varies)
    (weights,) = Interpreter(program).run({}, [stored]).values()
    if product.op is Op.CONV:
        return weights[0].reshape(len(weights[0]), -1)
    rows = weights.reshape(-1, weights.shape[-1])
    return rows if product.op is Op.MATMUL and stored == product.operands[0] else rows.T


def is_standard_transform(rows: Floats) -> bool:
    """Whether the rows repeat their weights and are mostly orthogonal, as in the transforms of
    Fourier, Hadamard and Haar, in a bank of band filters, and in a one-hot table.
    """
    rows = rows[:: max(1, len(rows) // _ROWS_READ)]
    sizes = np.sort(np.abs(rows))
    ties = np.diff(sizes) <= _TIE * sizes[:, -1:] / rows.shape[1]
    norms = np.linalg.norm(rows, axis=1)
    is_orthogonal = np.abs(rows @ rows.T) * rows.shape[1] ** 0.5 <= _ORTHOGONAL * np.outer(
        norms, norms
    )
    return bool(ties.sum() >= _TIED_SHARE * sizes.size and is_orthogonal.mean() >= 0.5)
