"""A classifier of digits, its quantised copy, and a box around one image."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import netident as ni
from tests.support.quantising import quantise


def prepare(request):
    trained = ni.load(Path(ni.__file__).with_name("data") / "digits.npz")
    ni.save(trained, "digits.onnx", dtype="float32")
    copy = quantise(Path("digits.onnx"), "dynamic", weights="QUInt8", reduce_range=False)
    copy.rename("digits.int8.onnx")
    ends = np.add.outer(load_digits().data[8], [-2, 2]).clip(0, 16)
    lines = (
        f"(declare-const X_{k} Real) (assert (>= X_{k} {low})) (assert (<= X_{k} {high}))\n"
        for k, (low, high) in enumerate(ends)
    )
    Path("eight.vnnlib").write_text("".join(lines))
