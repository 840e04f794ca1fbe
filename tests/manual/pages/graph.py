import numpy as np

import netident as ni


def prepare(request):
    """The two models of the page's first example."""
    rng = np.random.default_rng(0)
    backbone = rng.normal(size=(32, 8))
    for name in ("cats", "dogs"):
        network = ni.Network.from_layers([backbone, rng.normal(size=(2, 32))], [None] * 2, "relu")
        ni.save(network, f"{name}.onnx")
