"""`same_class` on a box, through files and the command line as well."""

import json
import re
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import pytest

import netident as ni
from netident import Verdict
from tests.support.disguises import disguise, shuffle, store
from tests.support.networks import random_network
from tests.support.pairs import edited, quantised

BOX = (-2, 2)
GRID = np.stack(np.meshgrid(*[np.linspace(-2, 2, 401)] * 2), axis=-1).reshape(-1, 2)


def centred(network):
    """Every class wins somewhere."""
    bias = network.output.bias - np.median(network(GRID[::50]), axis=0)
    return edited(network, len(network.hidden), bias=bias)


A = centred(random_network((2, 10, 10, 3)))
B = disguise(quantised(A, bits=5))


def largest_disputed_lead(a, b, sign=1):
    ours, theirs = sign * a(GRID), sign * b(GRID)
    leads = np.diff(np.sort(ours, axis=1))[:, -1]
    return leads[ours.argmax(axis=1) != theirs.argmax(axis=1)].max()


def same_class(a, b, **options):
    return ni.compare(a, b, same_class=True, **{"box": BOX, "timeout": 600, **options})


def in_onnxruntime(path, point):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    feeds = {session.get_inputs()[0].name: np.array([point], dtype=np.float32)}
    return session.run(None, feeds)[0][0]


@pytest.mark.parametrize("lowest", [False, True])
@pytest.mark.parametrize("head", [None, "softmax", "log_softmax"])
def test_on_both_sides_of_the_true_margin(head, lowest):
    sign = -1 if lowest else 1
    lead = largest_disputed_lead(A, B, sign)
    a, b = replace(A, head=head), replace(B, head=head)
    above = same_class(a, b, margin=1.2 * lead, lowest=lowest)
    assert above.verdict is Verdict.EQUIVALENT
    assert lead <= above.margin < 1.2 * lead
    assert above.bound == np.inf
    assert above.proof.holds_for(a, b)
    below = same_class(a, b, margin=0.9 * lead, lowest=lowest)
    ours, theirs = sign * A(below.witness), sign * B(below.witness)
    assert below.classes == (ours.argmax(), theirs.argmax()) != (ours.argmax(),) * 2
    assert np.diff(np.sort(ours))[-1] >= 0.9 * lead


def test_confidence_is_the_probability_and_not_a_margin_that_it_implies():
    a, b = replace(A, head="softmax"), replace(B, head="softmax")
    ours = a(GRID)
    surest = ours.max(axis=1)[ours.argmax(axis=1) != b(GRID).argmax(axis=1)].max()
    above = same_class(a, b, confidence=surest + 0.005)
    assert above.verdict is Verdict.EQUIVALENT
    assert surest <= above.confidence <= surest + 0.005
    assert a(same_class(a, b, confidence=surest - 0.005).witness).max() >= surest - 0.005


def test_one_model_may_have_a_softmax_and_the_other_none():
    assert same_class(A, replace(B, head="softmax"), margin=1).verdict is Verdict.EQUIVALENT


@pytest.mark.parametrize("last", ["identity", "sigmoid", "tanh"])
def test_one_output_names_a_class_by_its_side(last):
    logit = centred(random_network((2, 8, 1)))
    a, b = (edited(x, 1, activation=last) for x in (logit, quantised(logit, bits=4)))
    level = 0.5 * (last == "sigmoid")
    lead = np.abs(logit(GRID))[(a(GRID) > level) != (b(GRID) > level)].max()
    assert same_class(a, b, margin=1.2 * lead).verdict is Verdict.EQUIVALENT
    found = same_class(a, b, margin=0.8 * np.tanh(lead))
    assert found.classes == (a(found.witness) > level, b(found.witness) > level)
    assert found.classes in ((0, 1), (1, 0))


def test_a_box_away_from_every_boundary_needs_no_margin():
    centre = GRID[np.diff(np.sort(A(GRID), axis=1))[:, -1].argmax()]
    found = same_class(A, B, box=(centre - 0.05, centre + 0.05))
    assert (found.verdict, found.margin) == (Verdict.EQUIVALENT, 0)


def test_ties_go_to_the_first_class():
    """Both outputs of `b` are zero on the whole box."""
    a, b = (ni.Network.from_layers([[[0.0], [1.0]]], [[0, x]], ["relu"]) for x in (3, -3))
    assert same_class(a, b).classes == (1, 0)
    assert same_class(a, b, lowest=True, timeout=0).verdict is not Verdict.DIFFERENT


def test_only_exact_equality_settles_a_boundary():
    assert same_class(A, shuffle(A)).exact
    undecided = same_class(A, disguise(A), timeout=0)
    assert undecided.verdict is Verdict.UNDECIDED
    assert 0 < undecided.margin < 1e-9


@pytest.mark.parametrize("option", ["margin", "confidence"])
def test_the_least_margin_that_was_proved_passes(option):
    a = random_network((30, 20, 20, 4))
    b, start = quantised(a), {"margin": 0.0, "confidence": 0.3}[option]
    found = same_class(a, b, box=(-0.5, 0.5), timeout=0, **{option: start})
    assert found.verdict is not Verdict.EQUIVALENT
    advice = float(re.search(rf"--{option} ([\d.]+\d)", str(found))[1])
    assert start <= getattr(found, option) < advice
    assert same_class(a, b, box=(-0.5, 0.5), **{option: advice}).verdict is Verdict.EQUIVALENT


def test_a_claim_about_no_input_says_so():
    assert "little or nothing" in str(same_class(A, B, margin=1e3))
    assert "little or nothing" not in str(
        same_class(A, B, margin=1.2 * largest_disputed_lead(A, B))
    )


@pytest.mark.parametrize("options", [{"atol": 1}, {"exact": True}, {"box": None}, {"margin": -1}])
def test_questions_that_make_no_sense_are_refused(options):
    with pytest.raises(ni.InputError):
        same_class(A, B, **options)


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_branches_on_an_executor(pool):
    gap, lead = np.abs(A(GRID) - B(GRID)).max(), largest_disputed_lead(A, B)
    with pool(1, *[get_context("spawn")] * (pool is ProcessPoolExecutor)) as executor:
        within = ni.compare(A, B, box=BOX, atol=1.05 * gap, timeout=600, executor=executor)
        assert gap <= within.bound <= 1.05 * gap
        assert lead <= same_class(A, B, margin=1.2 * lead, executor=executor).margin


def test_a_saved_proof_answers_its_own_question_only(cli, tmp_path):
    files = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for network, path in zip((A, B), files, strict=True):
        ni.save(store(network), path)
    proof, asked = tmp_path / "p.json", ["--box=-2:2", "--same-class", "--margin", "0.5"]
    assert cli("compare", *files, *asked, "--proof", proof).code == 0
    replayed = cli("compare", *files, *asked, "--replay", proof, "--json")
    assert (replayed.code, replayed.json["margin"] < 0.5) == (0, True)
    assert cli("compare", *files, "--box=-1:1", *asked[1:3], "0.6", "--replay", proof).code == 0
    for other in (
        [],
        ["--box=-2:2", "--atol", "9"],
        asked[:2],
        [*asked, "--lowest"],
        ["--box=-3:3", *asked[1:]],
        [*asked[:2], "--confidence", "0.51"],
    ):
        assert cli("compare", *files, *other, "--replay", proof).code == 2
    # The claim is not symmetric, so the order of the files is part of it.
    assert cli("compare", *files[::-1], *asked, "--replay", proof).code == 2
    forged = json.loads(proof.read_text())
    forged["same_class"]["margin"] = 0.0
    proof.write_text(json.dumps(forged))
    assert cli("compare", *files, *asked[:2], "--replay", proof, "--timeout", "0.1").code == 3


@pytest.mark.parametrize("kind", ["gemm", "matmul"])
@pytest.mark.parametrize("form", ["qdq", "qoperator", "dynamic"])
def test_files_from_the_quantiser_against_onnxruntime(form, kind, tmp_path):
    pytest.importorskip("onnxruntime")
    from tests.support.quantising import float_model, quantise

    a = float_model(tmp_path / "a.onnx", kind)
    b = quantise(a, form)
    found = same_class(a, b, box=(-3, 3))
    assert "Replayed A and B in onnxruntime" in found.message
    assert found.classes == tuple(in_onnxruntime(x, found.witness).argmax() for x in (a, b))

    box, rng = (-0.1, 0.1), np.random.default_rng(0)
    points = rng.uniform(*box, (300, 6))
    outputs = [ni.load(x)(points) for x in (a, b)]
    gap = np.abs(np.subtract(*outputs)).max()
    beyond = ni.compare(a, b, box=box, atol=0.9 * gap, timeout=600)
    assert np.ptp([in_onnxruntime(x, beyond.witness) for x in (a, b)], axis=0).max() > 0.9 * gap
    alone = ni.compare(a, b, box=box, timeout=0)
    assert alone.verdict is Verdict.DIFFERENT
    assert gap <= alone.bound < 12 * gap
    assert ni.compare(b, b, box=box).exact


@pytest.mark.parametrize("classes", [2, 3])
def test_a_scikit_learn_classifier(classes, tmp_path):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.neural_network import MLPClassifier

    points, paths = (
        GRID[:: 401 * 2 + 7].astype(np.float32),
        [tmp_path / "a.onnx", tmp_path / "b.onnx"],
    )
    with warnings.catch_warnings(action="ignore"):
        model = MLPClassifier((6,), solver="lbfgs", alpha=1, max_iter=50, random_state=0)
        model.fit(points, np.digitize(points.sum(axis=1), [0, 1][: classes - 1]))
        for path in paths:
            path.write_bytes(skl2onnx.to_onnx(model, points[:1]).SerializeToString())
            model.coefs_ = [weights.round(1) for weights in model.coefs_]
    found = same_class(*paths)
    assert "onnxruntime" in found.message
    assert found.classes == tuple(in_onnxruntime(path, found.witness) for path in paths)
    assert same_class(*paths, confidence=0.95).verdict is Verdict.EQUIVALENT
