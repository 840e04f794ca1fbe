"""A classifier of digits, its quantised copy, and a box around one image."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from tests.manual.pages import quantised


def prepare(request):
    quantised.prepare(request)
    ends = np.add.outer(load_digits().data[8], [-2, 2]).clip(0, 16)
    lines = (
        f"(declare-const X_{k} Real) (assert (>= X_{k} {low})) (assert (<= X_{k} {high}))\n"
        for k, (low, high) in enumerate(ends)
    )
    Path("eight.vnnlib").write_text("".join(lines))
