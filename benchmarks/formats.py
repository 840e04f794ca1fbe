"""Reading and writing every format, small and large."""

from functools import partial

import netident as ni
from benchmarks.harness import Case, checkpoint, command, require
from netident.formats.precision import rounded
from tests.support.keras_files import layer, write_keras
from tests.support.networks import random_network

SIZES = {
    "small": (5, 50, 50, 50, 50, 50, 50, 5),
    "1M weights": (784, 700, 640, 10),
    "10M weights": (784, 2800, 2800, 10),
}
WRITTEN = (".onnx", ".safetensors", ".npz", ".nnet")
READ_ONLY = (".h5", ".keras", ".pt")


def network_of(size):
    return rounded(random_network(SIZES[size], rng=7), "float32")


def model_file(folder, size, suffix):
    network, path = network_of(size), folder / f"model{suffix}"
    if suffix == ".pt":
        require("torch").save(ni.to_torch(network, dtype="float32").state_dict(), path)
    elif suffix in READ_ONLY:
        layers = [
            layer(
                "Dense",
                x.name,
                weights=[x.weights[index - 1].T.astype("f4"), x.bias.astype("f4")],
                activation="linear" if x is network.output else "relu",
            )
            for index, x in enumerate(network.layers)
        ]
        write_keras(path, [network.n_inputs], layers, sequential=True)
    else:
        ni.save(network, path)
    return path


def read(size, suffix, folder):
    path = model_file(folder, size, suffix)

    def job():
        assert ni.load(path, activation="relu").widths == SIZES[size][1:-1]

    return job


def write(size, suffix, folder):
    return partial(ni.save, network_of(size), folder / f"model{suffix}")


def open_in_onnxruntime(size, folder):
    runtime, path = require("onnxruntime"), model_file(folder, size, ".onnx")

    def job():
        runtime.InferenceSession(str(path))

    return job


def convert(size, folder):
    return command("convert", model_file(folder, size, ".onnx"), "-o", folder / "copy.safetensors")


def through_torch(size, folder):
    require("torch")
    network = network_of(size)

    def job():
        assert ni.from_torch(ni.to_torch(network)).layout == network.layout

    return job


def t5_block(folder):
    path = checkpoint("google-t5/t5-small")

    def job():
        assert ni.load(path, layers="encoder.block.0", activation="relu").widths == (2048,)

    return job


def cases():
    for size in SIZES:
        for suffix in (*WRITTEN, *READ_ONLY):
            slow = suffix == ".nnet" and size == "10M weights"
            rivals = (
                {"onnxruntime": partial(open_in_onnxruntime, size)} if suffix == ".onnx" else {}
            )
            yield Case(
                f"read {suffix}, {size}", partial(read, size, suffix), rivals=rivals, slow=slow
            )
            if suffix in WRITTEN:
                yield Case(f"write {suffix}, {size}", partial(write, size, suffix), slow=slow)
        yield Case(f"to_torch and from_torch, {size}", partial(through_torch, size))
        yield Case(f"netident convert, {size}", partial(convert, size))
    yield Case("read one block of T5-small", t5_block)
