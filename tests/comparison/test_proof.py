import ast
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from netident.comparison import Proof, checker, compare
from netident.comparison.checker.steps import CloneStep, LinearStep
from netident.errors import InputError
from tests.support.disguises import disguise, plant_removable, store
from tests.support.networks import random_graph
from tests.support.pairs import edited
from tests.support.planting import plant_rare

A = store(random_graph((4, 7, 6, 2)))
B = store(disguise(plant_removable(A)))


@pytest.fixture(scope="module")
def proof():
    return compare(A, B).proof


def test_a_saved_proof_gives_the_same_bound(proof, tmp_path):
    proof.save(tmp_path / "p.json")
    assert Proof.load(tmp_path / "p.json").check(A, B) == proof.check(A, B) > 0


def test_a_proof_holds_for_no_other_function(proof):
    assert not proof.holds_for(A, edited(B, 2, bias=B.output.bias + 1e-3))
    assert not proof.holds_for(A, plant_rare(B, 1))
    assert not proof.holds_for(A, replace(B, head="softmax"))
    assert not proof.holds_for(A, random_graph((4, 3, 2)))
    assert not proof.holds_for(A, random_graph((5, 3, 2)))


@pytest.mark.parametrize(
    "forge",
    [
        lambda step: step._replace(partners=np.roll(step.partners, 1)),
        lambda step: step._replace(scales=-step.scales),
        lambda step: step._replace(scales=0 * step.scales),
        lambda step: step._replace(scales=np.nan * step.scales),
        lambda step: step._replace(scales=step.scales[1:]),
        lambda step: step._replace(partners=step.partners - 7),
        lambda step: step._replace(neurons=0 * step.neurons),
        lambda step: step._replace(partner_layer=step.layer + 1),
        lambda step: step._replace(partner_layer=step.layer, partners=step.neurons),
        lambda step: step._replace(layer=-1),
        lambda step: LinearStep(step.layer, step.neurons, "left"),
        lambda step: LinearStep(step.layer, step.neurons, "constant"),
    ],
)
def test_forged_steps_are_refused(proof, forge):
    steps = list(proof.steps)
    index = next(k for k, step in enumerate(steps) if isinstance(step, CloneStep))
    steps[index] = forge(steps[index])
    assert not replace(proof, steps=tuple(steps)).holds_for(A, B)


@pytest.mark.parametrize(
    "changes",
    [
        {"version": 3},
        {"steps": 3},
        {"steps": [{"layer": 0.5, "neurons": [0], "regime": "left"}]},
        {"steps": [{"layer": 0, "neurons": [[0]], "regime": "left"}]},
        {"steps": [{"layer": 0, "neurons": [10**30], "regime": "left"}]},
        {"steps": [{"layer": 0, "neurons": [0], "regime": "up"}]},
        {"atol": "inf"},
        {"box": [[1], [0]], "atol": 1},
        {"box": [[0], [1]]},
        {"box": {"a": 1}, "atol": 1},
        {"same_class": {"margin": 1, "confidence": None, "lowest": False}},
        {"box": [[0], [1]], "same_class": {"margin": -1, "confidence": None, "lowest": False}},
        {"sha256": [1]},
        {"swapped": "false"},
        {"atol": True},
        {"steps": ""},
    ],
)
def test_damaged_files_are_refused(proof, tmp_path, changes):
    proof.save(path := tmp_path / "p.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match="not a proof"):
        Proof.load(path)


def test_the_checker_imports_no_search_code():
    imported = {
        node.module
        for path in Path(checker.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
    }
    beyond_the_base = {
        name
        for name in imported
        if name.startswith(("netident.comparison", "netident.structure"))
        and not name.startswith(checker.__name__)
    }
    assert beyond_the_base == {"netident.comparison.classes", "netident.comparison.scores"}
