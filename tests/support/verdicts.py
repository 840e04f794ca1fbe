"""What each verdict on two whole models has to bear out."""

import numpy as np

from netident.comparison import Verdict
from netident.comparison.whole import compare_whole


def assert_equivalent(a, b, **options):
    found = compare_whole(a, b, **options)
    assert found.verdict is Verdict.EQUIVALENT, found
    return found


def assert_different(a, b, **options):
    found = compare_whole(a, b, **options)
    assert found.verdict is Verdict.DIFFERENT, found
    first, second = (model.run(found.witness)[found.output] for model in (a, b))
    assert np.abs(first - second).max() >= 0.999 * found.gap > 0
    return found


def assert_not_equivalent(a, b, **options):
    for pair in ((a, b), (b, a)):
        found = compare_whole(*pair, timeout=0.5, **options)
        assert found.verdict is not Verdict.EQUIVALENT, found
    return found
