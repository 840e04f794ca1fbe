"""`reduce`, `inspect` and the minimal width solver."""

import subprocess
import sys
import time
from functools import partial

import numpy as np

import netident as ni
from benchmarks.harness import Case, command, require, shared
from netident.structure.theory.width import narrowest
from tests.support.disguises import plant_removable, shuffle, store
from tests.support.networks import random_network

MILLION = (784, 700, 700, 10)


def acas():
    return ni.load(shared("models/acas_1_1.onnx"))


def planted_file(folder, layout):
    """A float32 file with 8 removable neurons in each layer. No layout means ACAS Xu."""
    network = acas() if layout is None else random_network(layout, rng=7)
    path = folder / f"{network.layout}.onnx"
    ni.save(store(shuffle(plant_removable(network, 7), 7)), path, dtype="float32")
    return path, sum(network.widths)


def load_and_reduce(layout, folder):
    path, neurons = planted_file(folder, layout)

    def job():
        result = ni.reduce(ni.load(path))
        if result.neurons != neurons:
            raise RuntimeError(f"{result.neurons} neurons are left, not {neurons}")
        return {"neurons": result.neurons}

    return job


def with_onnxslim(layout, folder):
    onnx, onnxslim = require("onnx"), require("onnxslim")
    path, _ = planted_file(folder, layout)

    def neurons(model):
        onnx.save(model, folder / "slim.onnx")
        return sum(ni.load(folder / "slim.onnx").widths)

    return lambda: {"neurons": partial(neurons, onnxslim.slim(str(path)))}


def from_the_command_line(verb, layout, folder):
    path, _ = planted_file(folder, layout)
    return command(verb, path, *(["-o", folder / "out.onnx"] if verb == "reduce" else []))


def onnxslim_command(layout, folder):
    require("onnxslim")
    tokens = [
        sys.executable,
        "-m",
        "onnxslim",
        planted_file(folder, layout)[0],
        folder / "out.onnx",
    ]

    def job():
        subprocess.run(tokens, capture_output=True, check=True)

    return job


def ten_times_the_width(width, folder):
    jobs = [load_and_reduce((100, size, 10), folder) for size in (width, 10 * width)]

    def fastest(job):
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - start)
        return min(seconds)

    return lambda: {"time_ratio": fastest(jobs[1]) / fastest(jobs[0])}


def inspect(layout, folder):
    network = ni.load(planted_file(folder, layout)[0])
    return lambda: {"clones": len(ni.inspect(network).clones)}


def on_a_box(name, radius, atol, folder):
    network = ni.load(shared(f"models/{name}"))

    def job():
        result = ni.reduce(network, box=(-radius, radius), atol=atol)
        return {"before": sum(network.widths), "neurons": result.neurons, "bound": result.bound}

    return job


def orient(inputs, width, outputs, folder):
    rng = np.random.default_rng(11)
    normals, outgoing = rng.normal(size=(width, inputs)), rng.normal(size=(outputs, width))
    flipped, offsets = rng.random(width) < 0.5, rng.normal(size=width)
    remainder = -outgoing[:, flipped] @ normals[flipped]
    normals *= 1 + 1e-10 * rng.normal(size=normals.shape)
    tolerance, relu = 1e-9 * np.sqrt(inputs * width * outputs), ni.get_activation("relu")

    def job():
        found = narrowest(normals, offsets, outgoing, remainder, relu, tolerance=tolerance)
        return {"extra_neurons": found.extra}

    return job


def masked_resnet(shifts):
    """ResNet-50 with half of its inner BatchNorm scales zeroed, and the same built narrow."""
    torch = require("torch")
    require("transformers")
    from tests.support.whole.masking import half_masked, resnet

    wide, narrow = (resnet(64, (3, 4, 6, 3), narrow=x) for x in (False, True))
    return half_masked(wide, shifts=shifts), narrow, torch.randn(1, 3, 224, 224)


def runtime_ratio(first, second):
    """In onnxruntime on one thread, by the quickest of runs that take turns."""
    onnxruntime = require("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(path, options) for path in (first, second)]
    image, seconds = np.random.default_rng(0).normal(size=(1, 3, 224, 224)), [[], []]
    for _ in range(10):
        for own, session in zip(seconds, sessions, strict=True):
            start = time.process_time()
            session.run(None, {"input": image.astype(np.float32)})
            own.append(time.process_time() - start)
    return min(seconds[0]) / min(seconds[1])


def shrink_an_export(shifts, tool, folder):
    *modules, image = masked_resnet(shifts)
    from tests.support.whole.disguises import exported

    model, narrow, small = (folder / f"{name}.onnx" for name in ("masked", "narrow", "small"))
    for module, path in zip(modules, (model, narrow), strict=True):
        exported(module, {"input": image}, path)
    onnx, rival = require("onnx"), require("onnxslim") if tool == "onnxslim" else None

    def job():
        if rival:
            onnx.save(rival.slim(str(model)), small)
        else:
            ni.reduce(model).save(small)
        return {
            "size_over_narrow": small.stat().st_size / narrow.stat().st_size,
            "run_over_masked": partial(runtime_ratio, small, model),
        }

    return job


def shrink_a_module(folder):
    module, narrow, image = masked_resnet(shifts=False)
    size = sum(x.numel() for x in narrow.parameters())
    return lambda: {"size_over_narrow": ni.reduce(module, example=image).parameters / size}


def cases():
    for shifts, name, size in ((False, "masked", 1.001), (True, "masked but shifted", 1.01)):
        yield Case(
            f"reduce an export of ResNet-50, half {name}",
            partial(shrink_an_export, shifts, "netident"),
            {"size_over_narrow": size, "run_over_masked": 1},
            {"onnxslim": partial(shrink_an_export, shifts, "onnxslim")},
            repeats=1,
        )
    yield Case(
        "reduce ResNet-50 as a module, half masked",
        shrink_a_module,
        {"size_over_narrow": 1},
        repeats=1,
    )
    for name, layout, targets in (
        ("ACAS Xu with 48 planted neurons", None, {"neurons": 300}),
        ("a million weights", MILLION, {"seconds": 0.2}),
    ):
        rivals = {"onnxslim": partial(with_onnxslim, layout)}
        yield Case(f"load and reduce {name}", partial(load_and_reduce, layout), targets, rivals)
        yield Case(f"inspect {name}", partial(inspect, layout))
        commands = {"onnxslim": partial(onnxslim_command, layout)}
        for verb, rivals in (("reduce", commands), ("inspect", {})):
            job = partial(from_the_command_line, verb, layout)
            yield Case(f"netident {verb}, {name}", job, rivals=rivals)
    for width in (1000, 10_000):
        name = f"reduce 100-{10 * width}-10 against 100-{width}-10"
        yield Case(name, partial(ten_times_the_width, width), {"time_ratio": 15}, repeats=1)
    for model, radius, atol in (
        ("acas_1_1.onnx", 0.05, None),
        ("mlperf_ad01_bn.h5", 1.0, None),
        ("cersyve_robot_dog.onnx", 1.0, 0.01),
    ):
        name = f"reduce {model} on [-{radius}, {radius}]" + (f" to {atol}" if atol else "")
        yield Case(name, partial(on_a_box, model, radius, atol), repeats=1, slow=atol is None)
    for layout in (
        (784, 128, 1),
        (512, 2048, 512),
        (561, 500, 6),
        (30, 128, 2),
        (20, 100, 1),
        (1, 100, 1),
    ):
        name = "orient the kinks of " + "-".join(map(str, layout))
        yield Case(name, partial(orient, *layout), {"extra_neurons": 0, "seconds": 1})
