"""`align` on whole models: shuffled copies, and independent runs beside Git Re-Basin."""

from functools import partial

import numpy as np

import netident as ni
from benchmarks.harness import Case, require
from benchmarks.whole_models import folder_of, support

_PUBLISHED = {
    "ResNet-50": "microsoft/resnet-50",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_FIRST_SEED = 6
"""The search was tuned on the seeds before it."""
_RUNS = {"ResNet": (6, 8), "Transformer": (6, 8), "ResNet20": (3, 8), "WideResNet20": (3, 4)}
"""How many are trained, and for how many epochs."""
_DATA_ROWS = 512


def shuffled(name, folder):
    require("transformers")
    from netident.rewriting.editable import open_editable

    original = open_editable(folder_of(name))
    edits = support("symmetries").random_edits(original.coupling, rescale=False)
    original.rewritten(edits).save(folder / "shuffled")

    def job():
        found = ni.align(original.side.path, folder / "shuffled")
        pairs = zip(original.model.module.parameters(), found.model.parameters(), strict=True)
        return {"tensors that differ": lambda: sum(not x.equal(y) for x, y in pairs)}

    return job


def independent(kind, method, _):
    """Each run is aligned to the one before it."""
    runs = require("benchmarks.independent_runs")
    count, epochs = _RUNS[kind]
    models = [runs.trained(getattr(runs, kind), _FIRST_SEED + k, epochs) for k in range(count)]
    training, _, X, y = runs.digits()
    align = {
        "weights": lambda a, b: ni.align(a, b, example=X[:1]).model,
        "data": lambda a, b: ni.align(a, b, data=training[:_DATA_ROWS]).model,
        "Git Re-Basin": require("benchmarks.git_rebasin").weight_matching,
    }[method]

    def job():
        pairs = [(a, align(a, b)) for a, b in zip(models, [*models[1:], models[0]], strict=True)]
        return {"barrier": lambda: np.mean([runs.barrier(a, b, X, y) for a, b in pairs])}

    return job


def cases():
    for label, name in _PUBLISHED.items():
        targets = {"seconds": 20, "tensors that differ": 0}
        yield Case(
            f"align {label}, shuffled", partial(shuffled, name), targets, repeats=1, slow=True
        )
    for kind, (count, _) in _RUNS.items():
        rivals = {"Git Re-Basin": partial(independent, kind, "Git Re-Basin")}
        for method in ("weights", "data"):
            name = f"align {count} pairs of independent {kind}s, by {method}"
            yield Case(
                name,
                partial(independent, kind, method),
                rivals=rivals,
                repeats=1,
                slow=kind.endswith("20"),
            )
