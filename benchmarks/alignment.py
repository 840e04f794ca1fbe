"""`align` on whole models: shuffled copies, and independent runs beside Git Re-Basin."""

import math
import time
from collections import defaultdict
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
_RATIOS = {name: f"{name} over Git Re-Basin" for name in ("search", "align")}


def shuffled(name, folder):
    require("transformers")
    from netident.rewriting.editable import open_editable

    original = open_editable(folder_of(name))
    edits = support("symmetries").random_edits(original.coupling, rescale=False)
    original.rewritten(edits).save(folder / "shuffled")

    def job():
        found = ni.align(original.side.path, folder / "shuffled")
        if found.relation != "related":
            raise RuntimeError(str(found))
        pairs = zip(original.model.module.parameters(), found.model.parameters(), strict=True)
        return {"tensors that differ": lambda: sum(not x.equal(y) for x, y in pairs)}

    return job


def search_alone(a, b, example):
    """Git Re-Basin's job: from two modules whose axes are known, to a rearranged copy of B."""
    from netident.alignment.assignment import Moves
    from netident.alignment.whole.matching import Matching
    from netident.alignment.whole.pairing import pair_weights
    from netident.alignment.whole.search import match_as_a_copy, search
    from netident.parallel import silent
    from netident.rewriting.editable import open_editable

    ours, theirs = (open_editable(x, example) for x in (a, b))
    coupling, partners = theirs.coupling, pair_weights(ours.program.weights, theirs.program.weights)

    def job():
        fresh, deadline = Matching(coupling, partners, Moves(True, True)), time.time() + 60
        found = match_as_a_copy(fresh, deadline, silent) or search(fresh, deadline, silent)
        return theirs.rewritten(found.edits()).model

    return job


def independent(kind, _):
    """Each run is aligned to the one before it. The methods take turns, in CPU time."""
    runs, rival = require("benchmarks.independent_runs"), require("benchmarks.git_rebasin")
    count, epochs = _RUNS[kind]
    models = [runs.trained(getattr(runs, kind), _FIRST_SEED + k, epochs) for k in range(count)]
    training, _, X, y = runs.digits()

    def measured(a, b):
        methods = {
            "Git Re-Basin": partial(rival.weight_matching, a, b),
            "search": search_alone(a, b, X[:1]),
            "align": lambda: ni.align(a, b, example=X[:1]).model,
            "align on data": lambda: ni.align(a, b, data=training[:_DATA_ROWS]).model,
        }
        figures = defaultdict(lambda: math.inf)
        for name in [*methods, *[*methods][:-1]]:  # The first turn pays for imports.
            start = time.process_time()
            aligned, key = methods[name](), f"{name}: seconds"
            figures[key] = min(figures[key], time.process_time() - start)
            if name != "search" and f"{name}: barrier" not in figures:
                figures[f"{name}: barrier"] = runs.barrier(a, aligned, X, y)
        return figures

    def job():
        each = list(map(measured, models, [*models[1:], models[0]]))
        means = {key: np.mean([x[key] for x in each]) for key in each[0]}
        rivals = means["Git Re-Basin: seconds"]
        return means | {key: means[f"{name}: seconds"] / rivals for name, key in _RATIOS.items()}

    return job


def cases():
    for label, name in _PUBLISHED.items():
        targets = {"seconds": 20, "tensors that differ": 0}
        yield Case(
            f"align {label}, shuffled", partial(shuffled, name), targets, repeats=1, slow=True
        )
    for kind, (count, _) in _RUNS.items():
        yield Case(
            f"align {count} pairs of independent {kind}s",
            partial(independent, kind),
            dict.fromkeys(_RATIOS.values(), 0.5),
            repeats=1,
            slow=kind.endswith("20"),
        )
