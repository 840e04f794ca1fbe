"""Our own safetensors and npz files, which hold any network exactly."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from netident.formats.checkpoint.tensors import Checkpoint
from netident.formats.limits import MAX_STEPS, MAX_WEIGHTS, check_size
from netident.formats.precision import as_stored, fits_float32, read_precision
from netident.formats.records import METADATA_KEY, VERSION, check_version, read_signature
from netident.formats.tracing.tracer import unique_names
from netident.network import FLOAT32, INPUT, Layer, Network


def write_npz(network: Network, path: Path, dtype: str | None) -> None:
    tensors, description = _describe(network, dtype)
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **{METADATA_KEY: np.array(description)}, **tensors)


def write_safetensors(network: Network, path: Path, dtype: str | None) -> None:
    from safetensors.numpy import save

    tensors, description = _describe(network, dtype)
    path.write_bytes(save(tensors, {METADATA_KEY: description}))


def read_native(description: str, tensors: Checkpoint) -> Network:
    record = check_version(json.loads(description))
    keys = [
        key for layer in record["layers"] for key in (layer["bias"], *layer["weights"].values())
    ]
    check_size([len(record["layers"])], MAX_STEPS, "its list of layers")
    check_size([sum(math.prod(tensors.shapes[key]) for key in keys)], MAX_WEIGHTS, "its weights")
    layers = tuple(
        Layer(
            str(layer["name"]),
            {int(source): tensors[key] for source, key in layer["weights"].items()},
            tensors[layer["bias"]],
            layer["activation"],
        )
        for layer in record["layers"]
    )
    signature = read_signature(record["signature"])
    network = Network(int(record["n_inputs"]), layers, head=record["head"], signature=signature)
    return as_stored(network, read_precision(record["precision"]))


def _describe(network: Network, dtype: str | None) -> tuple[dict[str, Any], str]:
    """Tensors are named as in a PyTorch state dict, and the description says what each is."""
    if dtype is None:
        narrow = network.precision.relative >= FLOAT32.relative and fits_float32(network)
        dtype = "float32" if narrow else "float64"
    # A zip archive would cut a name at a NUL, and takes slashes for folders.
    stems = [
        "".join(c if c.isalnum() or c in "._-" else "_" for c in x.name) for x in network.layers
    ]
    tensors: dict[str, np.ndarray] = {}
    layers = []
    for layer, stem in zip(network.layers, unique_names(stems), strict=True):
        keys = {source: weight_key(stem, source, max(layer.weights)) for source in layer.weights}
        tensors |= {keys[source]: block for source, block in layer.weights.items()}
        tensors[f"{stem}.bias"] = layer.bias
        spec = layer.activation.portable_spec
        layers.append(
            {"name": layer.name, "activation": spec, "weights": keys, "bias": f"{stem}.bias"}
        )
    record = {
        "version": VERSION,
        "n_inputs": int(network.n_inputs),
        "layers": layers,
        "head": network.head,
        "precision": asdict(network.precision),
        "signature": network.signature and asdict(network.signature),
    }
    return {key: np.ascontiguousarray(x, dtype) for key, x in tensors.items()}, json.dumps(record)


def weight_key(layer: str, source: int, nearest: int) -> str:
    """The block from a layer's nearest source is its `weight`. The others are skips."""
    origin = "input" if source == INPUT else source
    return f"{layer}.weight" if source == nearest else f"{layer}.weight_from_{origin}"
