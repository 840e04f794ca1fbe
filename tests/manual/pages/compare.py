"""A classifier of digits, and the copies of it that the page compares."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import netident as ni


def prepare(request):
    trained = ni.load(Path(ni.__file__).with_name("data") / "digits.npz")
    ni.save(trained, "digits.onnx", dtype="float32")
    ni.save(trained, "digits.safetensors", dtype="float32")

    first, last = trained.layers[0], trained.layers[1:]
    bias = first.bias + np.eye(first.width)[7]
    changed = ni.Layer(first.name, first.weights, bias, first.activation)
    ni.save(ni.Network(64, (changed, *last), head=trained.head), "port.onnx", dtype="float32")

    rng = np.random.default_rng(0)
    tensors = {"embed.weight": rng.normal(size=(50, 8)), "conv.weight": rng.normal(size=(4, 8, 3))}
    save_file(tensors, "before.safetensors")
    tensors["embed.weight"][42] += 0.01
    save_file(tensors, "after.safetensors")
