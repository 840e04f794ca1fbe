"""`compare` and `align`, beside weight matching, `rebasin` and Polygraphy."""

import time
from functools import partial

import numpy as np

import netident as ni
from benchmarks.harness import Case, checkpoint, command, require, shared
from netident.checkpoints import compare_checkpoints, group_files
from netident.formats import list_blocks, open_tensors
from netident.network.storage import FLOAT16
from tests.support.disguises import disguise, rescale, shuffle, store
from tests.support.networks import random_network
from tests.support.pairs import perturbed
from tests.support.planting import plant_rare
from tests.support.weight_matching import weight_distance, weight_matching

T5 = "google-t5/t5-small"
SEED = 2027
# The input ranges of ACAS Xu's property 3, normalised.
PROPERTY_3 = [-0.3035, -0.0095, 0.4934, 0.3, 0.3], [-0.2986, 0.0095, 0.5, 0.5, 0.5]


def acas():
    return ni.load(shared("models/acas_1_1.onnx"))


def chain(*layout, rng=SEED):
    return store(random_network(layout, rng=rng))


def t5_block():
    path = checkpoint(T5)
    return ni.load(path, layers=list_blocks(path)[0].name, activation="relu")


deep = partial(chain, 784, 256, 256, 256, 256, 10)
NETWORKS = {
    "ACAS Xu": (acas, 0.02),
    "784-256-256-256-256-10": (deep, 0.1),
    "a T5 block": (t5_block, 0.5),
}


def expect(verdict, result):
    if result.verdict is not verdict:
        raise RuntimeError(str(result))
    return result


def rescaled(build):
    """A copy of the same widths, which is all that the rivals accept."""
    return (a := build()), store(rescale(shuffle(a, SEED), SEED))


def disguised(build):
    return (a := build()), store(disguise(a, SEED))


def planted(build):
    a = build()
    return a, store(disguise(plant_rare(a, len(a.hidden) // 2, SEED), SEED))


def unrelated(build):
    return build(), build(rng=SEED + 1)


def proving(pair, _):
    a, b = pair()
    return lambda: {"bound": expect(ni.Verdict.EQUIVALENT, ni.compare(a, b)).bound}


def refuting(pair, _):
    a, b = pair()
    return lambda: {"size": np.abs(expect(ni.Verdict.DIFFERENT, ni.compare(a, b)).witness).max()}


def left_over(a, rearrange):
    def job():
        moved = rearrange()
        return {"weight distance": lambda: weight_distance(a, moved)}

    return job


def aligning(pair, _, **options):
    a, b = pair()
    return left_over(a, lambda: ni.align(a, b, **options).network)


def by_weight_matching(pair, _):
    a, b = pair()
    return left_over(a, lambda: weight_matching(a, b))


def by_rebasin(pair, _):
    rebasin, torch = require("rebasin"), require("torch")
    a, b = pair()

    def as_module(network):
        steps = []
        for index, layer in enumerate(network.layers):
            dense = torch.nn.Linear(network.size_of(index - 1), layer.width)
            dense.weight.data = torch.tensor(layer.weights[index - 1], dtype=torch.float32)
            dense.bias.data = torch.tensor(layer.bias, dtype=torch.float32)
            steps += [dense, torch.nn.ReLU()]
        return torch.nn.Sequential(*steps[:-1])

    first = as_module(a)

    def job():
        second = as_module(b)
        rebasin.PermutationCoordinateDescent(first, second, torch.zeros(1, a.n_inputs)).rebasin()
        return {"weight distance": lambda: weight_distance(a, ni.from_torch(second))}

    return job


def as_files(pair, folder):
    paths = folder / "a.onnx", folder / "b.onnx"
    for network, path in zip(pair(), paths, strict=True):
        ni.save(network, path, dtype="float32")
    return paths


def on_files(verdict, pair, folder):
    paths = as_files(pair, folder)
    return lambda: {"right": ni.compare(*map(ni.load, paths)).verdict is verdict}


def by_polygraphy(verdict, pair, folder):
    """Its default tolerances, on 100 random inputs."""
    backend, comparator = require("polygraphy.backend.onnxrt"), require("polygraphy.comparator")
    logger = require("polygraphy.logger").G_LOGGER
    logger.module_severity = logger.CRITICAL
    paths = as_files(pair, folder)

    def job():
        runners = [backend.OnnxrtRunner(backend.SessionFromOnnx(str(path))) for path in paths]
        results = comparator.Comparator.run(runners, comparator.DataLoader(iterations=100))
        passed = bool(comparator.Comparator.compare_accuracy(results))
        return {"right": passed == (verdict is ni.Verdict.EQUIVALENT)}

    return job


def whole_process(verb, pair, folder):
    return command(verb, *as_files(pair, folder))


def growth(_):
    pairs = [disguised(partial(chain, 128, width, 10)) for width in (2000, 20_000)]

    def seconds(a, b):
        start = time.process_time()
        expect(ni.Verdict.EQUIVALENT, ni.compare(a, b))
        return time.process_time() - start

    def job():
        narrow, wide = (min(seconds(*pair) for _ in range(3)) for pair in pairs)
        return {"times as long": wide / narrow}

    return job


def reach(_):
    networks = [ni.load(path) for path in sorted(shared("models").glob("*_*"))]

    def job():
        pairs = ((a, store(disguise(a, SEED + k))) for a in networks for k in range(100))
        verdicts = [ni.compare(a, b, timeout=0).verdict for a, b in pairs]
        return {"pairs": len(verdicts), "missed": len(verdicts) - verdicts.count("equivalent")}

    return job


def planted_reach(_):
    """Counts a miss only where random inputs of some size show that the neuron matters."""
    networks = [ni.load(path) for path in sorted(shared("models").glob("*_*"))]

    def matters(a, b):
        rng = np.random.default_rng(SEED)
        points = rng.normal(size=(5000, a.n_inputs)) * 10 ** rng.uniform(-1, 5, (5000, 1))
        ours, theirs = a(points), b(points)
        return bool((np.abs(ours - theirs).max(axis=1) > 1e-4 * np.abs(ours).max(axis=1)).any())

    def job():
        figures = {"found": 0, "without effect": 0, "missed": 0}
        for a in networks:
            for k in range(100):
                b = plant_rare(a, k % len(a.hidden), SEED + k, samples=500)
                verdict = ni.compare(a, store(disguise(b, SEED + k)), timeout=2).verdict
                unseen = "missed" if verdict != "different" and matters(a, b) else "without effect"
                figures["found" if verdict == "different" else unseen] += 1
        return figures

    return job


def on_a_box(_):
    a = acas()
    b = store(a, np.float16, FLOAT16)
    job = partial(ni.compare, a, b, box=PROPERTY_3, atol=0.003, timeout=600)
    return lambda: {"bound": expect(ni.Verdict.EQUIVALENT, job()).bound}


def whole_checkpoints(folder):
    original, rng = checkpoint(T5), np.random.default_rng(SEED)
    with open_tensors(original) as stored:
        tensors = dict(stored)
    for block in list_blocks(original):
        first, second = (layer.weight for layer in block.layers)
        order = rng.permutation(len(tensors[first]))
        scales = rng.uniform(0.1, 10, len(order)).astype(np.float32)
        tensors[first] = tensors[first][order] * scales[:, None]
        tensors[second] = np.ascontiguousarray(tensors[second][:, order] / scales)
    require("safetensors.numpy").save_file(tensors, copy := folder / "model.safetensors")
    return lambda: {"changed": len(compare_checkpoints(original, copy).changes)}


def many_files(folder):
    base, paths = chain(64, 128, 128, 10), [folder / f"{k}.onnx" for k in range(200)]
    for k, path in enumerate(paths):
        ni.save(disguise(perturbed(base, 0.01, k % 40), k), path, dtype="float32")

    def job():
        grouping = group_files(paths)
        return {"groups": len(grouping.groups), "pairs compared": grouping.comparisons}

    return job


def cases():
    same, different = ni.Verdict.EQUIVALENT, ni.Verdict.DIFFERENT
    for name, (build, seconds) in NETWORKS.items():
        pair = partial(rescaled, build)
        rivals = {
            "weight matching": partial(by_weight_matching, pair),
            "rebasin": partial(by_rebasin, pair),
        }
        limit = {"seconds": seconds}
        yield Case(f"compare {name}, disguised", partial(proving, partial(disguised, build)), limit)
        yield Case(f"compare {name}, shuffled and rescaled", partial(proving, pair), limit, rivals)
        yield Case(f"align {name}, shuffled and rescaled", partial(aligning, pair), limit, rivals)
        yield Case(f"witness in {name}", partial(refuting, partial(planted, build)), {"seconds": 2})

    pair = partial(unrelated, deep)
    yield Case(
        "align unrelated 784-256-256-256-256-10, permutations only",
        partial(aligning, pair, flip=False, rescale=False),
        rivals={
            "weight matching": partial(by_weight_matching, pair),
            "rebasin": partial(by_rebasin, pair),
        },
    )
    for name, verdict, make in (("disguised", same, disguised), ("planted", different, planted)):
        pair = partial(make, deep)
        yield Case(
            f"compare two ONNX files, 784-256-256-256-256-10, {name}",
            partial(on_files, verdict, pair),
            rivals={"Polygraphy": partial(by_polygraphy, verdict, pair)},
        )
    small, large = partial(chain, 5, *[50] * 6, 5), partial(chain, 784, 4096, 1024, 10)
    for name, build, limit in (("small", small, {"seconds": 1}), ("large", large, {})):
        for verb, make in (("compare", disguised), ("align", rescaled)):
            job = partial(whole_process, verb, partial(make, build))
            yield Case(f"netident {verb}, two {name} ONNX files", job, limit)
    yield Case("compare at ten times the width", growth, {"times as long": 15}, repeats=1)
    yield Case("ACAS Xu in float16, within 0.003 on the box of property 3", on_a_box, repeats=1)
    yield Case("diff two T5-small checkpoints", whole_checkpoints, repeats=1)
    yield Case("group 200 files", many_files, repeats=1)
    yield Case("100 disguises of each model", reach, {"missed": 0}, repeats=1, slow=True)
    yield Case(
        "100 planted neurons in each model", planted_reach, {"missed": 1}, repeats=1, slow=True
    )
