"""Reading scikit-learn's multilayer perceptrons, alone or behind scalers in a pipeline."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from netident.errors import InputError, import_extra
from netident.formats.tracing import Signal, Traced, Tracer, operations
from netident.formats.tracing.signal import concatenate
from netident.network import Network
from netident.scope import Scope


def from_sklearn(model: Any) -> Network:
    """A regressor's `predict` or a classifier's `predict_proba`, as a network."""
    import_extra("sklearn", "sklearn")
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    *transformers, mlp = _steps(model)
    if type(mlp) not in (MLPClassifier, MLPRegressor):
        raise InputError(
            f"Expected an MLPClassifier or MLPRegressor, or a Pipeline that ends in one, "
            f"not {type(mlp).__name__}."
        )
    for step in (*transformers, mlp):
        if not hasattr(step, "n_features_in_"):
            raise InputError(f"The {type(step).__name__} has not been fitted. Call fit first.")
    network = _read(transformers, mlp)
    if type(mlp) is MLPRegressor:
        return network
    return replace(network, scope=(Scope("MLPClassifier", "predict_proba", ("classes_",)),))


def _read(transformers: list[Any], mlp: Any) -> Network:
    tracer = Tracer([[(*transformers, mlp)[0].n_features_in_]])
    x: Traced = tracer.inputs[0]
    for transformer in transformers:
        x = _transform(transformer, x, tracer)
    for index, (weights, bias) in enumerate(zip(mlp.coefs_, mlp.intercepts_, strict=True)):
        x = tracer.activate(x, mlp.activation) if index else x
        x = Signal.of(x).linear(weights.T, f"fc{index + 1}") + bias
    if mlp.out_activation_ == "softmax":
        return tracer.finish([tracer.softmax(x, [0], "softmax", "softmax")])
    if mlp.out_activation_ not in ("identity", "logistic"):
        raise InputError(f"The output activation {mlp.out_activation_!r} cannot be represented.")
    x = tracer.activate(x, mlp.out_activation_)
    if mlp.out_activation_ == "logistic" and x.size == 1:
        x = concatenate([1 - x, x], 0)
    return tracer.finish([x])


def _steps(model: Any) -> Iterator[Any]:
    from sklearn.pipeline import Pipeline

    if not isinstance(model, Pipeline):
        yield model
        return
    for _, step in model.steps:
        if step not in (None, "passthrough"):
            yield from _steps(step)


def _transform(step: Any, x: Traced, tracer: Tracer) -> Traced:
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

    kind, name = type(step), type(step).__name__
    if kind is StandardScaler:
        return (x - (step.mean_ if step.with_mean else 0)) / (step.scale_ if step.with_std else 1)
    if kind is RobustScaler:
        centred = x - (step.center_ if step.with_centering else 0)
        return centred / (step.scale_ if step.with_scaling else 1)
    if kind in (MinMaxScaler, MaxAbsScaler):
        x = x * step.scale_ + step.min_ if kind is MinMaxScaler else x / step.scale_
        low, high = getattr(step, "feature_range", (-1, 1))
        return operations.clip(tracer, x, low, high, name) if getattr(step, "clip", False) else x
    if kind is PCA:
        spread = np.sqrt(step.explained_variance_) if step.whiten else np.ones(1)
        spread = np.maximum(spread, np.finfo(spread.dtype).eps)
        return Signal.of(x - step.mean_).linear(step.components_, name) / spread
    raise InputError(
        f"The step {name} is not a scaler or PCA, so it cannot be part of a network. "
        "Pass the steps after it, as in pipeline[1:]."
    )
