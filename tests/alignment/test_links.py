"""The scores that a tensor between two groups gives."""

import numpy as np
import pytest

from netident.alignment.whole.links import Link


@pytest.mark.parametrize("widths", [(6, 9), (200, 9), (150, 300)], ids=str)
def test_cutting_a_tensor_of_low_rank_changes_no_score(widths):
    rng, (rows, columns) = np.random.default_rng(0), widths
    shapes = (rows, 5), (5, 3, 5), (columns, 5)
    a, b = (np.einsum("ip,prq,jq->jri", *(rng.normal(size=x) for x in shapes)) for _ in range(2))
    link = Link.of((a, b), [2], [0])
    for end, spelling in enumerate(["jri,jk,krl->il", "jri,il,krl->jk"]):
        shares = rng.random((widths[1 - end],) * 2).astype(np.float32)
        expected = np.einsum(spelling, a, shares, b, optimize=True)
        assert np.abs(link.scores(end, shares) - expected).max() < 1e-4 * np.abs(expected).max()
