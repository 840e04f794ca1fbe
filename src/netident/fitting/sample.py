"""Checking a table's arrays, and setting rows aside before anything is fitted."""

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import Floats, Ints
from netident.errors import InputError

MAX_COLUMNS = 2_000
"""With more, the limit on parameters leaves room for hardly a neuron."""
MAX_FITTED_ROWS = 200_000
"""Every step passes over them. The rest still judge the fit, as held-out rows."""
LEAST_HELD_OUT = 10
"""Fewer would tell too little about the error on new rows."""
# Squares of numbers beyond these leave the range of float64.
_SMALLEST, _LARGEST = 1e-150, 1e150


def checked_table(inputs: ArrayLike, targets: ArrayLike) -> tuple[Floats, Floats]:
    """`X` and `y` as (rows, inputs) and (rows, outputs) arrays of finite numbers."""
    x, y = _as_matrix(inputs, "X"), _as_matrix(targets, "y")
    if len(x) != len(y):
        raise InputError(f"X has {len(x):,} rows but y has {len(y):,}. Each row needs both.")
    if x.shape[1] + y.shape[1] > MAX_COLUMNS:
        raise InputError(
            f"The table has {x.shape[1] + y.shape[1]:,} columns, past the limit of "
            f"{MAX_COLUMNS:,}. Leave some out, or project the inputs first."
        )
    return x, y


def checked_noise(noise: ArrayLike | None, n_outputs: int) -> Floats | None:
    if noise is None:
        return None
    problem = InputError(
        f"noise is one standard deviation, or one for each of {n_outputs} outputs."
    )
    try:
        levels = np.broadcast_to(np.asarray(noise, dtype=np.float64), n_outputs)
    except (TypeError, ValueError) as error:
        raise problem from error
    if not (np.isfinite(levels) & (levels >= 0)).all():
        raise problem
    return levels


def hold_out(inputs: Floats, targets: Floats, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """The shuffled indices of the rows to fit and of the rows to check.

    A row that is repeated exactly counts once, since its copies share their noise. Rows with the
    same inputs stay on one side, or a fit could pass the check from memory.
    """
    rows = np.sort(np.unique(_keys(np.hstack([inputs, targets])), return_index=True)[1])
    # Led by its sorted cells, a row's key ranks the same in any order of rows and columns.
    keys = _keys(np.hstack([np.sort(inputs[rows], axis=1), inputs[rows]]))
    groups = np.unique(keys, return_inverse=True)[1]
    places = rng.permutation(groups.max() + 1)[groups]
    held = places < max(LEAST_HELD_OUT, (groups.max() + 1) // 10)
    fitted = rng.permutation(rows[~held])
    return fitted[:MAX_FITTED_ROWS], np.sort(np.r_[rows[held], fitted[MAX_FITTED_ROWS:]])


def _keys(rows: Floats) -> Floats:
    """Each row as one opaque value, which sorts far faster than a row does."""
    return np.ascontiguousarray(rows + 0.0).view(f"V{rows.itemsize * rows.shape[1]}").ravel()


def _as_matrix(values: ArrayLike, name: str) -> Floats:
    try:
        if np.iscomplexobj(values):
            raise TypeError("they are complex")
        array = np.ma.filled(np.ma.asarray(values, dtype=np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold real numbers: {error}") from error
    if array.ndim not in (1, 2) or not array.size:
        raise InputError(f"{name} must have shape (rows,) or (rows, columns), not {array.shape}.")
    matrix = np.asarray(array).reshape(len(array), -1)
    faulty = np.flatnonzero(~(np.abs(matrix) < _LARGEST).all(axis=1))
    if len(faulty):
        raise InputError(
            f"{name} has a value that is missing, infinite or beyond {_LARGEST:g} in "
            f"{len(faulty):,} row(s), the first at index {faulty[0]}. Correct or remove them."
        )
    spans = np.ptp(matrix, axis=0)
    if ((spans > 0) & (spans < _SMALLEST)).any():
        raise InputError(f"A column of {name} varies by less than {_SMALLEST:g}. Rescale it.")
    return matrix
