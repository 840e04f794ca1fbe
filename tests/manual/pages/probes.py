from pathlib import Path

import numpy as np

import netident as ni
from netident.network.parameters import flatten, unflatten
from tests.support.networks import random_network


def prepare(request):
    network = random_network((20, 16, 1))
    weights = flatten(network).astype(np.float32).astype(np.float64)
    ni.save(unflatten(network, weights), "model.onnx", dtype="float32")
    ni.save(ni.load("model.onnx"), "copy.onnx")
    weights[7] *= 1.01
    ni.save(unflatten(network, weights), "tampered.onnx", dtype="float32")
    Path("service.py").write_text("import netident\n\npredict = netident.load('copy.onnx')\n")
    outputs = ni.probes(ni.load("model.onnx")).outputs.astype(np.float32)
    np.savetxt("recorded.csv", outputs, "%.9g", header="y0", comments="")
