"""Small ONNX files in two types, and what a runtime makes of them."""

import numpy as np
import pytest

import netident as ni
from tests.support.onnx_models import write_model

onnxruntime = pytest.importorskip("onnxruntime")

WEIGHTS = {"W": (4, 8), "b": (8,), "V": (8, 3), "c": (3,), "U": (4, 3)}


def in_both_types(folder, body, shapes=WEIGHTS, outputs=3, **more):
    """The same numbers in float32 and in float16, so that only the arithmetic differs."""
    rng = np.random.default_rng(0)
    numbers = {name: np.float16(rng.normal(size=shape)) for name, shape in shapes.items()}
    numbers |= {"far": np.float16([64]), "small": np.float16([2.0**-6]), **more}
    used = {name: x for name, x in numbers.items() if f" {name})" in body or f" {name}," in body}
    return [
        write_model(
            folder / f"{kind}.onnx",
            f"({kind}[n, 4] x) => ({kind}[n, {outputs}] y)",
            body,
            dtype=dtype,
            **{name: x.astype(dtype) for name, x in used.items()},
        )
        for kind, dtype in (("float", np.float32), ("float16", np.float16))
    ]


def deployed(path, points, runner=onnxruntime.InferenceSession):
    dtype = ni.load(path).signature.inputs[0].dtype
    with np.errstate(all="ignore"):
        return runner(str(path)).run(None, {"x": np.atleast_2d(points).astype(dtype)})[0] * 1.0
