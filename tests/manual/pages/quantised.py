"""A classifier of digits, its quantised copy, and their images."""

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
    images, labels = load_digits(return_X_y=True)
    np.savez("images.npz", images=images, labels=labels)
