"""Narrowing casts are rounding, and overflow is a difference."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator
from scipy.special import erf

import netident as ni
from netident.comparison import Verdict, compare
from tests.support.onnx_models import save_graph, write_model

HALF, SINGLE, DOUBLE = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE


def run(path, rows):
    """In the file's own types, which onnxruntime widens on a CPU."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(str(path)).run(None, {"x": np.float32(np.atleast_2d(rows))})[0]


def with_cast(path, place, to, seed=0, last="Identity"):
    """3-6-2, with one of its four values taken through another type."""
    rng = np.random.default_rng(seed)
    weights = {"A": np.float32(rng.normal(size=(3, 6))), "B": np.float32(rng.normal(size=(6, 2)))}
    steps = [("MatMul", ["A"]), ("Relu", []), ("MatMul", ["B"]), (last, [])]
    nodes, name = [], "x"
    for index, (operator, more) in enumerate([*steps, ("Identity", [])]):
        if index == place:
            nodes += [
                make_node("Cast", [name], ["c"], to=to),
                make_node("Cast", ["c"], ["d"], to=SINGLE),
            ]
            name = "d"
        nodes.append(
            make_node(operator, [name, *more], [name := "y" if index == 4 else f"v{index}"])
        )
    return save_graph(path, nodes, 3, **weights)


@pytest.mark.parametrize("last", ["Identity", "Tanh", "Softmax", "LogSoftmax"])
@pytest.mark.parametrize("place", range(5))
@pytest.mark.parametrize("to", [HALF, TensorProto.BFLOAT16])
def test_a_narrowing_cast_is_rounding_within_the_bound(place, to, last, tmp_path):
    plain = with_cast(tmp_path / "a.onnx", None, None, place, last)
    cast = with_cast(tmp_path / "b.onnx", place, to, place, last)
    a, b = ni.load(plain), ni.load(cast)
    rows = np.random.default_rng(0).uniform(-1, 1, (500, 3))
    gap = float(np.abs(run(plain, rows) - run(cast, rows)).max())
    found = compare(a, b)
    assert (found.verdict, found.exact) == (Verdict.EQUIVALENT, False)
    assert "values cast to" in found.message
    assert 0 < gap <= found.bound
    for options in ({"exact": True}, {"atol": gap / 2}, {"atol": gap / 2, "box": (-1, 1)}):
        assert compare(a, b, timeout=0.05, **options).verdict is Verdict.UNDECIDED
    assert ni.reduce(b).bound >= gap


def test_a_widening_cast_is_exact(tmp_path):
    a, b = (ni.load(with_cast(tmp_path / "m.onnx", *cast)) for cast in [(None, None), (1, DOUBLE)])
    assert compare(a, b, exact=True).exact


def test_a_cast_between_two_shifts_that_cancel_is_not_rounding(tmp_path):
    nodes = [
        make_node("Add", ["x", "far"], ["s"]),
        make_node("Cast", ["s"], ["c"], to=HALF),
        make_node("Cast", ["c"], ["d"], to=SINGLE),
        make_node("Sub", ["d", "far"], ["y"]),
    ]
    path = save_graph(tmp_path / "b.onnx", nodes, 1, far=np.float32([4096]))
    assert run(path, [0.9]) == 0
    same = ni.Network.from_layers([np.float32([[1]])], None, "relu")
    assert compare(same, ni.load(path), timeout=0).verdict is Verdict.UNDECIDED


def in_half(path, first, second, gain=None):
    """A float32 network and the file that computes it in float16."""
    first, second = np.float16(first), np.float16(second)
    nodes = [
        make_node("Cast", ["x"], ["h"], to=HALF),
        make_node("MatMul", ["h", "A"], ["u"]),
        make_node("Mul", ["u", "gain"], ["z"]) if gain else make_node("Identity", ["u"], ["z"]),
        make_node("Relu", ["z"], ["r"]),
        make_node("MatMul", ["r", "B"], ["o"]),
        make_node("Cast", ["o"], ["y"], to=SINGLE),
    ]
    save_graph(path, nodes, len(first), A=first, B=second, gain=np.float16([gain or 1]))
    weights = [np.float32(first.T) * np.float32(gain or 1), np.float32(second.T)]
    return ni.Network.from_layers(weights, None, "relu"), ni.load(path)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("sizes", "box"),
    [((1e-3, 1), (0, 2e5)), ((1e3, 1e-3), (-50, 50)), ((30, 30), (-50, 50)), ((3e3, 3e3), None)],
    ids=["input", "hidden", "output", "no box"],
)
def test_an_overflow_is_a_difference(seed, sizes, box, tmp_path):
    rng, path = np.random.default_rng(seed), tmp_path / "b.onnx"
    a, b = in_half(path, sizes[0] * rng.normal(size=(4, 8)), sizes[1] * rng.normal(size=(8, 1)))
    for options in ({}, {"atol": 1e9}):
        found = compare(a, b, box=box, **options)
        assert (found.verdict, found.gap) == (Verdict.DIFFERENT, np.inf)
        assert not np.isfinite(run(path, found.witness)[0, found.output])
    small = compare(a, b, box=(0, 0.1 / sizes[0]))
    assert small.verdict is Verdict.EQUIVALENT
    assert small.proof.check(a, b, box=box) is None


def test_a_box_on_which_float16_underflows(tmp_path):
    weights = np.random.default_rng(0).normal(size=(5, 8))
    a, b = in_half(tmp_path / "b.onnx", 1e-3 * weights[:4], weights[4:].T)
    assert not run(tmp_path / "b.onnx", np.full(4, 1e-6)).any()
    found = compare(a, b, box=(0, 1e-6), timeout=0)
    assert found.verdict is Verdict.UNDECIDED
    assert "underflow" in str(found)


def test_an_overflow_that_folding_hides_gives_no_equivalence(tmp_path):
    a, b = in_half(path := tmp_path / "b.onnx", [[1024.0]], [[1.0]], gain=2.0**-10)
    assert not np.isfinite(run(path, [100.0])).all()
    found = compare(a, b, box=(0, 100), timeout=0)
    assert found.verdict is not Verdict.EQUIVALENT
    assert "float16" in str(found)
    assert compare(a, b, box=(0, 50)).verdict is Verdict.EQUIVALENT


def test_two_files_that_overflow_alike_are_not_different(tmp_path):
    _, b = in_half(tmp_path / "b.onnx", [[1024.0]], [[1.0]])
    assert compare(b, b, box=(0, 100), timeout=0).verdict is Verdict.UNDECIDED
    assert "overflows where a value passes 65504" in compare(b, b).message


def test_float32_overflows_too(tmp_path):
    a = ni.load(with_cast(tmp_path / "a.onnx", None, None))
    ni.save(a, tmp_path / "b.onnx", dtype="float64")
    assert compare(a, ni.load(tmp_path / "b.onnx"), box=(-1e39, 1e39)).verdict is Verdict.DIFFERENT


def test_gelu_with_16_bit_constants_is_not_exactly_gelu(tmp_path):
    ports, root = "(float16[n, 1] x) => (float16[n, 1] y)", 2**0.5 * 1.003
    body = "s = Div(x, root) e = Erf(s) p = Add(e, one) h = Mul(x, half) y = Mul(h, p)"
    path = write_model(
        tmp_path / "b.onnx", ports, body, dtype=np.float16, root=root, one=1.0, half=0.5
    )
    ideal = ni.Network.from_layers([[[1.0]]], None, ["gelu"])
    x = np.linspace(-1, 1, 21)
    gap = np.abs(x / 2 * (1 + erf(x / float(np.float16(root)))) - ideal(x[:, None])[:, 0]).max()
    assert compare(ideal, ni.load(path)).bound >= gap > 1e-4


def test_a_cast_back_to_float16_inputs_is_rounding_too(tmp_path):
    def load(middle):
        body = f"w = Cast<to=1>(x) z = MatMul(w, A) {middle} y = Relu(u)"
        ports = "(float16[n, 3] x) => (float[n, 4] y)"
        return ni.load(write_model(tmp_path / "m.onnx", ports, body, A=(3, 4)))

    a, b = load("u = Identity(z)"), load("c = Cast<to=10>(z) u = Cast<to=1>(c)")
    assert compare(a, b, exact=True, timeout=0).verdict is Verdict.UNDECIDED


@pytest.mark.parametrize(("size", "is_rounding"), [(1.0, True), (1e-9, False)])
def test_no_verb_overlooks_a_cast_that_underflows(size, is_rounding, tmp_path, cli):
    def write(name, middle):
        body = f"z = MatMul(x, A) {middle} h = Relu(u) y = MatMul(h, B)"
        weights = {"A": size * np.eye(3)[:, ::-1] + size / 3, "B": np.ones((3, 1)) / size}
        return write_model(tmp_path / name, "(float[n, 3] x) => (float[n, 1] y)", body, **weights)

    probes = ni.probes(ni.load(write("a.onnx", "u = Identity(z)")), box=(-1, 1))
    cast = write("b.onnx", "c = Cast<to=10>(z) u = Cast<to=1>(c)")
    assert ni.verify(probes, ni.load(cast)).passed == is_rounding
    assert ni.verify(probes, ni.load(cast), atol=1e-9).outcome == "undecided"
    for verb in ("convert", "reduce"):
        done = cli(verb, cast, "-o", tmp_path / "c.onnx")
        assert done.code == (0 if is_rounding else 2)
        assert "float16" in done.out + done.err
