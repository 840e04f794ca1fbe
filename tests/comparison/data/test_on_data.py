"""`compare(data=)`, against the models run by hand."""

import json
import tracemalloc
from copy import deepcopy
from itertools import pairwise

import numpy as np
import pytest
from safetensors.numpy import save_file

import netident as ni
from netident.cli.app import main
from netident.formats.data import open_data
from tests.support.keras_files import layer, write_keras
from tests.support.onnx_models import run_rows, session, write_model
from tests.support.quantising import FORMS, float_model, inputs_for, quantise, with_plain_opsets

EQUIVALENT, DIFFERENT, UNDECIDED = ni.Verdict
ROWS = "(float[n, 3] x) => (float[n, 3] y)"


def chain(seed=0, widths=(5, 16, 16, 16, 4), noisy=None, head=None):
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=(m, n)) / n**0.5 for n, m in pairwise(widths)]
    if noisy is not None:
        sizes = [0.03 if k == noisy else 0.001 for k in range(len(weights))]
        weights = [w + s * rng.normal(size=w.shape) for w, s in zip(weights, sizes, strict=True)]
    return ni.Network.from_layers(weights, None, "tanh", head=head)


def rows_of(width, count=300):
    return np.random.default_rng(1).normal(size=(count, width)).astype(np.float32)


@pytest.mark.parametrize("form", FORMS)
def test_the_figures_are_those_of_onnxruntime(tmp_path, form):
    original = float_model(tmp_path / "model.onnx", "matmul")
    copy, x = quantise(original, form), inputs_for(original, 500, rng=1)
    a, b = run_rows(original, x), run_rows(copy, x)
    gaps, result = np.abs(a - b).max(axis=1), ni.compare(original, copy, data=x)
    assert result.verdict is UNDECIDED
    assert result.rows == 500
    assert np.isclose(result.gaps, gaps, atol=1e-5).mean() > 0.99  # A near tie may tip.
    assert result.typical_gap == pytest.approx(np.median(gaps), rel=0.02)
    assert result.agreement == pytest.approx((a.argmax(1) == b.argmax(1)).mean(), abs=0.005)
    assert [x.row for x in result.worst_rows] == np.argsort(-result.gaps, stable=True)[:5].tolist()
    assert result.layers


def test_atol_passes_and_fails_on_those_rows_only():
    a, b, x = chain(), chain(noisy=1), rows_of(5)
    gaps = np.abs(a(x) - b(x)).max(axis=1)
    passed = ni.compare(a, b, data=x, atol=1.001 * gaps.max())
    assert passed.verdict is EQUIVALENT
    assert "the given 300 rows only" in passed.message.splitlines()[0]
    failed = ni.compare(a, b, data=x, atol=np.median(gaps))
    assert (failed.verdict, failed.failures) == (DIFFERENT, 150)
    assert np.array_equal(failed.witness, x[[gaps.argmax()]])
    assert ni.compare(a, a, data=x).exact
    assert ni.compare(a, b, data=x, exact=True).verdict is DIFFERENT


@pytest.mark.parametrize("head", [None, "softmax"])
@pytest.mark.parametrize("lowest", [False, True])
def test_classes_are_asked_about_where_a_is_sure_enough(head, lowest):
    a, b, x = chain(head=head), chain(noisy=2, head=head), rows_of(5, 2000)
    scores = [(-1 if lowest else 1) * chain(noisy=k)(x) for k in (None, 2)]
    flips = scores[0].argmax(1) != scores[1].argmax(1)
    lead = np.diff(np.sort(scores[0])[:, -2:])[flips].max()
    asked = {"data": x, "same_class": True, "lowest": lowest}
    assert ni.compare(a, b, **asked).failures == flips.sum() > 0
    assert ni.compare(a, b, **asked, margin=0.999 * lead).failures == 1
    assert ni.compare(a, b, **asked, margin=1.001 * lead).verdict is EQUIVALENT
    assert ni.compare(a, b, **asked, confidence=0.999999).verdict is UNDECIDED  # No row is asked.


def test_one_output_is_a_probability_only_behind_a_sigmoid(tmp_path):
    ports, x = "(float[n, 1] x) => (float[n, 1] y)", np.linspace(0.3, 0.6, 20)[:, None]

    def pair(last):
        body = f"m = MatMul(x, W) s = Add(m, b) y = {last}(s)"
        shifts = (0.0, 0.1) if last == "Identity" else (-0.5, -0.4)
        paths = (tmp_path / f"{last}{k}.onnx" for k in (0, 1))
        return (
            write_model(p, ports, body, W=[[1.0]], b=b) for p, b in zip(paths, shifts, strict=True)
        )

    assert ni.compare(*pair("Identity"), data=x, same_class=True).verdict is EQUIVALENT
    assert ni.compare(*pair("Sigmoid"), data=x, same_class=True).verdict is DIFFERENT


def test_nan_never_passes(tmp_path):
    root = write_model(tmp_path / "a.onnx", ROWS, "y = Sqrt(x)")
    safe = write_model(tmp_path / "b.onnx", ROWS, "r = Relu(x) y = Sqrt(r)")
    x = np.abs(rows_of(3, 50))
    x[17, 1] = -1
    for asked in ({}, {"atol": 1e9}, {"same_class": True}):
        result = ni.compare(safe, root, data=x, **asked)
        assert (result.verdict, result.nan_rows, result.worst_rows[0].row) == (
            DIFFERENT,
            (0, 1),
            17,
        )
        assert ni.compare(root, root, data=x, **asked).verdict is UNDECIDED


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layer", range(4))
def test_the_layer_that_was_changed_most_comes_first(tmp_path, seed, layer):
    ni.save(chain(seed, noisy=layer), tmp_path / "b.onnx", dtype="float32")
    first = ni.compare(chain(seed), tmp_path / "b.onnx", data=rows_of(5)).layers[0]
    assert first.a == f"fc{layer + 1}"
    assert first.share > 0.7


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("swapped", [False, True])
def test_a_layer_whose_weights_quantise_badly_comes_first(tmp_path, form, swapped):
    """One huge weight on an input that is always zero takes up the range of the second matrix."""
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(6, 16)), rng.normal(size=(16, 16)) / 4
    first[:, 0], second[0, 0] = 0, 10
    body = "one = MatMul(x, W) r = Tanh(one) two = MatMul(r, U) s = Tanh(two) y = MatMul(s, V)"
    ports = "(float[n, 6] x) => (float[n, 4] y)"
    path = write_model(tmp_path / "m.onnx", ports, body, W=first / 3, U=second, V=(16, 4))
    pair = [path, quantise(with_plain_opsets(path), form)][:: -1 if swapped else 1]
    worst = ni.compare(*pair, data=inputs_for(path, 64)).layers[0]
    assert (worst.b if swapped else worst.a) == "two"


def test_dynamic_quantisation_runs_row_by_row_unless_told_otherwise(tmp_path):
    original = float_model(tmp_path / "model.onnx")
    copy, x = quantise(original, "dynamic"), inputs_for(original, 20)
    forwards, backwards = (ni.compare(original, copy, data=x[::step]) for step in (1, -1))
    np.testing.assert_allclose(forwards.gaps, backwards.gaps[::-1], atol=1e-5)
    assert "1 row at a time" in forwards.message
    a, b = (
        np.vstack([session(path).run(None, {"x": x[k : k + 8]})[0] for k in (0, 8, 16)])
        for path in (original, copy)
    )
    in_eights = ni.compare(original, copy, data=x, batch=8)
    np.testing.assert_allclose(in_eights.gaps, np.abs(a - b).max(axis=1), atol=1e-5)


@pytest.mark.parametrize("shape", ["1, 3", "4, 3", "3", "1, 1, 3"])
def test_a_fixed_batch_or_none_takes_any_number_of_rows(tmp_path, shape):
    free = write_model(tmp_path / "a.onnx", ROWS, "y = Tanh(x)")
    fixed = write_model(tmp_path / "b.onnx", ROWS.replace("n, 3", shape), "y = Softsign(x)")
    x = rows_of(3, 10)
    expected = np.abs(np.tanh(x) - x / (1 + np.abs(x))).max(axis=1)
    np.testing.assert_allclose(ni.compare(free, fixed, data=x).gaps, expected, atol=1e-6)


def test_a_model_that_mixes_its_rows_is_noticed(tmp_path):
    centred = write_model(tmp_path / "a.onnx", ROWS, "m = ReduceMean<axes=[0]>(x) y = Sub(x, m)")
    zero = write_model(tmp_path / "b.onnx", ROWS, "y = Sub(x, x)")
    assert "A depends on its batch" in ni.compare(centred, zero, data=rows_of(3, 9)).message


def test_images_reach_each_model_in_its_own_layout(tmp_path):
    first = write_model(
        tmp_path / "a.onnx", "(float[n, 2, 3, 4] x) => (float[n, 24] y)", "y = Flatten(x)"
    )
    body = "t = Transpose<perm=[0, 3, 1, 2]>(x) y = Flatten(t)"
    last = write_model(tmp_path / "b.onnx", "(float[n, 3, 4, 2] x) => (float[n, 24] y)", body)
    x = rows_of(24, 5).reshape(5, 2, 3, 4)
    for data in (x, x.transpose(0, 2, 3, 1), x.reshape(5, -1)):
        assert ni.compare(first, last, data=data).exact
        assert ni.compare(first, ni.load(last), data=data).exact
    with pytest.raises(ni.InputError, match="Transpose the data"):
        ni.compare(first, first, data=x.transpose(0, 2, 3, 1))
    with pytest.raises(ni.InputError, match=r"shape \[4, 3, 2\]"):
        ni.compare(first, first, data=x.reshape(5, 4, 3, 2))


def test_inputs_are_found_by_name_or_by_order_in_every_kind_of_file(tmp_path):
    ports = "(float[n, 2] u, int64[n, 1] k) => (float[n, 2] y)"
    a = write_model(tmp_path / "a.onnx", ports, "c = Cast<to=1>(k) y = Mul(u, c)")
    swapped = "(int64[n, 1] k, float[n, 2] u) => (float[n, 2] y)"
    b = write_model(tmp_path / "b.onnx", swapped, "c = Cast<to=1>(k) y = Add(u, c)")
    u, k = np.asfortranarray(rows_of(2, 30)), np.arange(30)[:, None]
    np.savez_compressed(tmp_path / "named.npz", label=k[:, 0], k=k, u=u, version=1)
    np.savez(tmp_path / "ordered.npz", u, k)
    np.save(tmp_path / "joined.npy", np.hstack([u, k]))
    np.savetxt(
        tmp_path / "t.csv", np.c_[k, k, u], "%.9g", ",", header="id,k,u[0],u[1]", comments=""
    )
    files = (tmp_path / name for name in ("named.npz", "ordered.npz", "joined.npy", "t.csv"))
    for data in ({"k": k.tolist(), "u": u}, (u, k), *files):
        gaps = ni.compare(a, b, data=data).gaps
        np.testing.assert_allclose(gaps, np.abs(u * k - (u + k)).max(axis=1), atol=1e-4)
    with pytest.raises(ni.InputError, match=r"takes int64, and the data has \d\.5"):
        ni.compare(a, b, data=(u, k + 0.5))


def test_padding_counts_unless_it_is_skipped(tmp_path):
    ports = "(float[n, 4, 2] x, float[n, 4] attention_mask) => (float[n, 4, 2] y)"
    a = write_model(tmp_path / "a.onnx", ports, "y = Identity(x)")
    body = "m = Unsqueeze(attention_mask, last) z = Mul(x, m) y = Add(z, small)"
    b = write_model(tmp_path / "b.onnx", ports, body, last=[2], small=1e-3)
    data = {"x": rows_of(8, 6).reshape(6, 4, 2), "attention_mask": np.tile([1, 1, 1, 0], (6, 1))}
    whole = ni.compare(a, b, data=data, atol=0.01)
    assert whole.verdict is DIFFERENT
    assert "Elsewhere the gap is at most 0.001" in str(whole)
    kept = ni.compare(a, b, data=data, atol=0.01, same_class=True, skip_padding=True)
    assert (kept.verdict, kept.agreement) == (EQUIVALENT, 1)
    assert "padded positions were left out" in kept.message
    assert "18 of 18 positions" in str(kept)


def test_a_classifier_with_a_map_of_probabilities_is_compared(tmp_path):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    x = rows_of(3)
    names = np.array(["ant", "bee", "cat"])[x.argmax(axis=1)]
    a, b = (LogisticRegression(C=c).fit(x, names) for c in (1, 0.001))
    result = ni.compare(to_onnx(a, x[:1]), to_onnx(b, x[:1]), data=x, same_class=True)
    assert result.failures == (a.predict(x) != b.predict(x)).sum() > 0


@pytest.mark.parametrize(
    ("suffix", "order"), [(".npz", "C"), (".npz", "F"), (".npy", "F"), (".safetensors", "C")]
)
def test_a_large_file_is_read_in_bounded_memory(tmp_path, suffix, order):
    path, x = tmp_path / f"x{suffix}", np.zeros((60_000, 400), np.float32, order)
    x[:, 0] = np.arange(len(x))
    writers = {".npz": np.savez_compressed, ".npy": np.save}
    writers.get(suffix, lambda path, x: save_file({"x": x}, path))(path, x)
    tracemalloc.start()
    seen = [next(iter(rows.values()))[:, 0].copy() for rows in open_data(path).batches(777)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(np.concatenate(seen), x[:, 0])
    assert peak < x.nbytes / 2


def test_an_output_without_a_partner_is_not_passed(tmp_path):
    a = write_model(tmp_path / "a.onnx", ROWS[:-1] + ", float[n, 3] z)", "y = Neg(x) z = Abs(x)")
    b, x = write_model(tmp_path / "b.onnx", ROWS, "y = Neg(x)"), rows_of(3)
    for pair in ((a, b), (b, a)):
        result = ni.compare(*pair, data=x, atol=1)
        assert result.verdict is UNDECIDED
        assert "add --only y." in result.message
        assert ni.compare(*pair, data=x, atol=1, only="y").verdict is EQUIVALENT


def test_a_keras_file_runs_in_its_own_types(tmp_path):
    weights = np.float16(rows_of(4, 3)).astype(np.float32)
    full, mixed = (
        write_keras(
            tmp_path / f"{dtype}.keras",
            [3],
            [layer("Dense", "d", "x", weights=[weights], use_bias=False, dtype=dtype)],
        )
        for dtype in ("float32", "mixed_float16")
    )
    x = 100 * rows_of(3)
    gaps = np.abs(x @ weights - np.float16(np.float16(x).astype(np.float32) @ weights)).max(axis=1)
    result = ni.compare(full, mixed, data=x, atol=0.01)
    assert result.verdict is DIFFERENT
    assert np.isclose(result.gaps, gaps, atol=1e-4).mean() > 0.99  # A near tie may tip.
    assert "B was run by netident in float16" in str(result)
    assert ni.compare(full, mixed, data=1e3 * x, atol=1e9).gap == np.inf


def test_rows_that_time_left_out_are_not_passed():
    result = ni.compare(chain(), chain(), data=rows_of(5, 9000), atol=1, timeout=0)
    assert (result.verdict, result.rows) == (UNDECIDED, 4096)


def test_a_module_runs_in_its_own_types(tmp_path):
    torch = pytest.importorskip("torch")
    ni.save(chain(), tmp_path / "a.onnx", dtype="float32")
    half, x = ni.to_torch(chain(), dtype=torch.bfloat16), rows_of(5, 40)
    with torch.no_grad():
        expected = np.abs(half(torch.tensor(x).bfloat16()).double().numpy() - chain()(x)).max(
            axis=1
        )
    for other in (tmp_path / "a.onnx", chain(), ni.to_torch(chain())):
        result = ni.compare(half, other, data=torch.tensor(x))
        np.testing.assert_allclose(result.gaps, expected, atol=1e-5)
        assert "A computes in bfloat16" in str(result)


def test_modules_take_pixels_beside_labels_and_a_norm_answers_for_itself():
    torch = pytest.importorskip("torch")
    nn, rng = torch.nn, np.random.default_rng(0)
    a = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3)).eval()
    b = deepcopy(a)
    b[1].eps = 0.1
    data = {"images": rng.integers(256, size=(9, 1, 8, 8), dtype="u1"), "labels": np.arange(9)}
    result = ni.compare(a, b, data=data)
    assert [layer.a for layer in result.layers] == ["1"]
    assert "neither model takes labels" in result.message


def test_a_layer_answers_for_its_rounding_also_where_that_replaces_a_relu(tmp_path):
    original = float_model(tmp_path / "model.onnx")
    result = ni.compare(original, quantise(original, "qdq"), data=inputs_for(original, 64))
    assert {layer.a for layer in result.layers} == {"x", "h", "y"}
    assert max(layer.error for layer in result.layers) < 0.05


def test_the_command_says_what_it_covers_and_its_advice_works(tmp_path, capsys):
    original = float_model(tmp_path / "model.onnx")
    copy, x, table = quantise(original, "qdq"), inputs_for(original, 40), tmp_path / "rows.csv"
    np.savetxt(table, np.c_[x, np.ones(40)], "%.9g", ",", header="a,b,c,d,e,f,label", comments="")
    command = ["compare", str(original), str(copy)]
    assert main(command) == 1
    assert "B is quantised" in capsys.readouterr().out
    assert main([*command, "--data", str(table)]) == 2
    assert "--ignore" in capsys.readouterr().err
    command += ["--data", str(table), "--ignore", "label"]
    assert main([*command, "--atol", "100", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["covers"], report["rows"]) == ("these rows only", 40)
    files = ["--witness", str(tmp_path / "w.npy"), "--plot", str(tmp_path / "gaps.png")]
    assert main([*command, "--atol", "1e-6", *files]) == 1
    assert np.allclose(np.load(tmp_path / "w.npy"), x[report["worst_rows"][0]["row"]])
    assert (tmp_path / "gaps.png").exists()


def test_a_column_of_text_is_left_out_and_named(tmp_path):
    a, b = chain(widths=(2, 3, 2)), chain(1, (2, 3, 2))
    (table := tmp_path / "t.csv").write_text("u;remark;v\n0,5;fine;1,25\n-2;odd;3\n")
    result, x = ni.compare(a, b, data=table), [[0.5, 1.25], [-2, 3]]
    np.testing.assert_allclose(result.gaps, np.abs(a(x) - b(x)).max(axis=1))
    assert "no numbers in remark" in result.message
    with pytest.raises(ni.InputError, match="no numbers in remark"):
        ni.compare(chain(widths=(3, 2)), chain(widths=(3, 2)), data=table)


def test_quantised_files_are_grouped_as_whole_models(tmp_path):
    original = float_model(tmp_path / "model.onnx")
    copy = quantise(original, "qdq")
    assert ni.group_files([copy, original, copy]).groups == ((copy, copy), (original,))


def test_large_whole_numbers_are_told_apart(tmp_path):
    ports = "(int64[n, 1] x) => (int64[n, 1] y)"
    a, b = (write_model(tmp_path / f"{k}.onnx", ports, "y = Add(x, k)", k=[k]) for k in (0, 1))
    assert ni.compare(a, b, data=np.array([[2**60]]), exact=True).verdict is DIFFERENT


def test_what_was_left_out_is_not_called_identical(tmp_path):
    ports = "(float[n, 3] x) => (float[n, 3] y, float[n, 3] z)"
    a = write_model(tmp_path / "a.onnx", ports, "y = Tanh(x) z = Abs(x)")
    b = write_model(tmp_path / "b.onnx", ROWS, "y = Tanh(x)")
    result = ni.compare(a, b, data=rows_of(3), only="y")
    assert "all outputs that were compared are identical" in result.message
    assert not result.exact


def test_nothing_but_padding_passes_nothing(tmp_path):
    ports = "(float[n, 4, 2] x, float[n, 4] attention_mask) => (float[n, 4, 2] y)"
    a, b = (write_model(tmp_path / f"{f}.onnx", ports, f"y = {f}(x)") for f in ("Abs", "Neg"))
    data = {"x": np.ones((3, 4, 2)), "attention_mask": np.zeros((3, 4))}
    assert ni.compare(a, b, data=data, atol=0.1, skip_padding=True).verdict is UNDECIDED


def test_a_row_on_which_both_give_nan_is_named(tmp_path):
    root, x = write_model(tmp_path / "a.onnx", ROWS, "y = Sqrt(x)"), np.ones((5000, 3))
    x[[4500, 4700]] = -1
    assert "first on row 4500" in ni.compare(root, root, data=x).message


def test_inputs_that_are_not_paired_by_name_are_reported(tmp_path):
    def model(u, v):
        ports = f"(float[n, 3] {u}, float[n, 3] {v}) => (float[n, 3] y)"
        return write_model(tmp_path / f"{u}.onnx", ports, f"y = Sub({u}, {v})")

    a, b, x = model("u", "v"), model("p", "q"), rows_of(3)
    assert "p of B got the same numbers as u of A" in ni.compare(a, b, data=(x, 2 * x)).message
    apart = ni.compare(a, b, data={"u": x, "v": x, "p": x, "q": 2 * x})
    assert "A took u, v from the data, and B p, q" in apart.message


def test_a_frame_may_mix_types():
    class Frame(dict):
        columns = property(list)

    a, b = chain(widths=(2, 3, 2)), chain(1, (2, 3, 2))
    frame = Frame(age=[0.5, -2.0], city=["Rome", "Oslo"], member=[True, False])
    result, x = ni.compare(a, b, data=frame), [[0.5, 1], [-2, 0]]
    np.testing.assert_allclose(result.gaps, np.abs(a(x) - b(x)).max(axis=1))
    assert "no numbers in city" in result.message


def test_ragged_rows_are_not_called_damage(tmp_path):
    np.save(tmp_path / "x.npy", np.array([[1, 2], [3]], object))
    with pytest.raises(ni.InputError, match="Pad the rows"):
        ni.compare(chain(), chain(), data=tmp_path / "x.npy")


@pytest.mark.parametrize("dtype", ["uint16", "float64"])
def test_token_ids_reach_a_module_in_any_type(dtype):
    torch = pytest.importorskip("torch")
    a, b, ids = torch.nn.Embedding(9, 4), torch.nn.Embedding(9, 4), np.arange(9).reshape(3, 3)
    expected = (a.weight - b.weight).abs().reshape(3, -1).amax(dim=1).detach()
    np.testing.assert_allclose(ni.compare(a, b, data=ids.astype(dtype)).gaps, expected, rtol=1e-6)
