import warnings

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    RobustScaler,
    StandardScaler,
)

from netident.errors import InputError
from netident.formats import from_sklearn, load, save
from tests.support.onnx_models import ports_of, session

X = np.random.default_rng(0).normal(3, 2, (40, 4))
TARGETS = {
    "one output": X[:, 0],
    "two outputs": X[:, :2],
    "two classes": (X[:, 0] > 3).astype(int),
    "named classes": np.array(["a", "b", "c"])[X[:, :3].argmax(axis=1)],
}


def fitted(target, *steps, activation="tanh"):
    kind = MLPClassifier if "classes" in target else MLPRegressor
    model = make_pipeline(
        *steps, kind(hidden_layer_sizes=(5, 3), activation=activation, max_iter=2, random_state=0)
    )
    with warnings.catch_warnings(action="ignore"):
        return model.fit(X, TARGETS[target])


def predictions(model, rows):
    return getattr(model, "predict_proba", model.predict)(rows).reshape(len(rows), -1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("steps", "activation"),
    [
        ([], "relu"),
        ([StandardScaler()], "logistic"),
        ([StandardScaler(with_mean=False), MinMaxScaler((-1, 2), clip=True)], "tanh"),
        ([RobustScaler(), MaxAbsScaler(), "passthrough", PCA(3, whiten=True)], "identity"),
    ],
)
def test_a_live_model_matches_its_predictions(target, steps, activation):
    model = fitted(target, *steps, activation=activation)
    network = from_sklearn(model if steps else model[-1])
    np.testing.assert_allclose(network(3 * X), predictions(model, 3 * X), atol=1e-12)


def test_other_steps_and_unfitted_models_are_refused():
    for model, message in [
        (fitted("one output", Normalizer()), "Normalizer is not a scaler"),
        (MLPRegressor(), "not been fitted"),
        (StandardScaler(), "Expected an MLP"),
    ]:
        with pytest.raises(InputError, match=message):
            from_sklearn(model)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "zipmap"), [("f4", True), ("f4", False), ("f8", False)])
def test_an_export_is_read_and_its_rewrite_replaces_it(target, dtype, zipmap, tmp_path):
    model, rows = fitted(target, StandardScaler()), X.astype(dtype)
    options = {MLPClassifier: {"zipmap": zipmap}} if "classes" in target else None
    with warnings.catch_warnings(action="ignore"):
        from skl2onnx import to_onnx

        exported = to_onnx(model, rows, options=options, target_opset=17)
    (tmp_path / "model.onnx").write_bytes(exported.SerializeToString())
    network = load(tmp_path / "model.onnx")
    np.testing.assert_allclose(network(X), predictions(model, X), atol=1e-5)

    save(network, tmp_path / "between.npz")
    save(load(tmp_path / "between.npz"), tmp_path / "copy.onnx")
    assert ports_of(tmp_path / "copy.onnx") == ports_of(tmp_path / "model.onnx")
    assert load(tmp_path / "copy.onnx").signature == network.signature
    first, second = (
        session(tmp_path / x).run(None, {"X": rows}) for x in ("model.onnx", "copy.onnx")
    )
    if "classes" in target:
        assert (first[0] == second[0]).all()
    for expected, found in zip(first[-1], second[-1], strict=True):
        assert found == pytest.approx(expected, abs=1e-5)
