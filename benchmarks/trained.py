"""Really trained networks for the recovery benchmarks."""

import warnings

import numpy as np

import netident as ni
from benchmarks.harness import checkpoint, require

T5, MINILM = "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def classifier(name, width, rng=0):
    """A ReLU network's logits, trained on standardised inputs."""
    datasets = require("sklearn.datasets")
    if name == "synthetic":
        X, y = datasets.make_classification(
            3000, 561, n_informative=40, n_redundant=400, n_classes=6, random_state=rng
        )
    else:
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X = (X - X.mean(axis=0)) / np.maximum(X.std(axis=0), 1e-9)
    model = require("sklearn.neural_network").MLPClassifier(
        (width,), max_iter=30 if name == "synthetic" else 200, random_state=rng
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # One-hot labels give two classes two outputs.
        model.fit(X, np.eye(2)[y] if y.max() == 1 else y)
    return ni.Network.from_layers([W.T for W in model.coefs_], model.intercepts_, "relu")


def block(model, index):
    """One feed-forward block of a downloaded transformer."""
    from netident.formats import list_blocks

    path = checkpoint(model)
    name = list_blocks(path)[index].name
    return ni.load(path, layers=name, activation="relu" if model == T5 else "gelu")


def gated_block(index):
    """One SwiGLU block of SmolLM2, whose bfloat16 weights are exact in float64."""
    require("torch")
    with require("safetensors").safe_open(checkpoint(SMOLLM), "pt") as file:
        gate, up, down = (
            file.get_tensor(f"model.layers.{index}.mlp.{name}_proj.weight").double().numpy()
            for name in ("gate", "up", "down")
        )
    return ni.GatedBlock(
        ni.Layer("gate", {-1: gate}, np.zeros(len(gate)), "silu"),
        ni.Layer("up", {-1: up}, np.zeros(len(up))),
        ni.Layer("down", {0: down}, np.zeros(len(down))),
    )
