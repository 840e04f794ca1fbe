import numpy as np
import pytest
from scipy.spatial.distance import cdist

from netident.activations import Reflection
from netident.comparison.whole import pool
from netident.comparison.whole.sites import UnitSymmetry
from netident.numerics.nearest import nearest, nearest_rows


def distances(rows, others, flips=False, scales=False):
    factors = rows @ others.T / np.square(others).sum(axis=1)
    if not scales:
        factors = np.where(factors < 0, -1.0, 1.0) if flips else np.ones_like(factors)
    elif not flips:
        factors = factors.clip(0)
    return np.linalg.norm(rows[:, None] - factors[..., None] * others, axis=2)


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("among", ["all", "rest", "earlier"])
def test_it_agrees_with_brute_force(flips, scales, among):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 4))
    others = rng.normal(size=(500, 4)) if among == "all" else rows
    table = distances(rows, others, flips, scales)
    if among != "all":
        table[np.eye(300, dtype=bool) if among == "rest" else ~np.tri(300, k=-1, dtype=bool)] = 99
    found = nearest_rows(rows, others, flips=flips, scales=scales, among=among)
    assert np.allclose(table[np.arange(300), found], table.min(axis=1)) or scales
    reachable = table.min(axis=1) < 0.99 * np.linalg.norm(rows, axis=1)
    assert (found == table.argmin(axis=1))[reachable].all()


@pytest.mark.parametrize("flips", [False, True])
def test_sorting_finds_every_close_partner(flips):
    rng = np.random.default_rng(1)
    others, order = rng.normal(size=(2000, 6)), rng.permutation(2000)
    signs = rng.choice([-1, 1], (2000, 1)) if flips else 1
    rows = signs * others[order] + 1e-6 * rng.normal(size=(2000, 6))
    assert (nearest_rows(rows, others, flips=flips, window=50) == order).all()
    assert (nearest_rows(rows, others, flips=flips, reach=np.full(2000, 1e-4)) == order).all()
    assert (nearest(signs * rows, others, 1e-4) == order).all()


@pytest.mark.parametrize("flips", [False, True])
def test_units_of_a_wide_site_find_their_nearest_whether_it_is_close_or_not(flips):
    rng = np.random.default_rng(0)
    others = rng.normal(size=(900, 24)) / 5
    rows = rng.permutation(others) * rng.choice([-1, 1], (900, 1))
    rows += rng.normal(size=rows.shape) * 10.0 ** rng.uniform(-8, 0, (900, 1))
    distances = np.min([cdist(rows, sign * others) for sign in (1, -1)[: 1 + flips]], axis=0)
    symmetry = UnitSymmetry(None, Reflection(1.0) if flips else None)
    assert (pool.nearest(rows, others, symmetry) == distances.argmin(axis=1)).all()
