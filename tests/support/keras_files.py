"""Files laid out as Keras 2 and Keras 3 write them, made without Keras."""

import io
import json
import re
import zipfile
from collections import Counter

import h5py


def layer(kind, name, *sources, weights=(), **config):
    """A `description` in `config` is written as the whole entry of the layer."""
    return {"kind": kind, "name": name, "sources": sources, "weights": weights, "config": config}


def tensor(name, index=0):
    return {"class_name": "__keras_tensor__", "config": {"keras_history": [name, 0, index]}}


def write_keras(path, shape, layers, *, sequential=False, outputs=None):
    """The input is named `x`, and the last layer is the output. The suffix picks the layout."""
    new = path.suffix == ".keras" or path.name.endswith(".weights.h5")
    entry = layer(
        "InputLayer", "x", **{"batch_shape" if new else "batch_input_shape": [None, *shape]}
    )
    config = {"layers": [_describe(x, new, sequential) for x in (entry, *layers)]}
    if not sequential:
        config |= {"input_layers": [["x", 0, 0]], "output_layers": [[layers[-1]["name"], 0, 0]]}
        config["output_layers"] = outputs or config["output_layers"]
    model = json.dumps(
        {"class_name": "Sequential" if sequential else "Functional", "config": config}
    )
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        if new:
            _numbered(file, layers)
        else:
            file.attrs["model_config"] = model
            write_named_weights(file.create_group("model_weights"), layers)
    if path.suffix == ".keras":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("config.json", model)
            archive.writestr("model.weights.h5", buffer.getvalue())
    else:
        path.write_bytes(buffer.getvalue())
    return path


def write_named_weights(root, layers):
    root.attrs["layer_names"] = [x["name"].encode() for x in layers]
    for x in layers:
        group = root.create_group(x["name"])
        kinds = (
            ["gamma", "beta", "mean", "variance"] if len(x["weights"]) > 2 else ["kernel", "bias"]
        )
        names = [f"{x['name']}/{kind}:0" for kind in kinds[: len(x["weights"])]]
        group.attrs["weight_names"] = [name.encode() for name in names]
        for name, array in zip(names, x["weights"], strict=True):
            group[name] = array


def _numbered(file, layers):
    counts = Counter()
    for x in layers:
        kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", x["kind"]).lower()
        group = file.create_group(f"layers/{kind}{f'_{counts[kind]}' if counts[kind] else ''}/vars")
        counts[kind] += 1
        for index, array in enumerate(x["weights"]):
            group[str(index)] = array


def _usual_settings(x):
    """Keras writes these even where they have their defaults."""
    if x["kind"] == "BatchNormalization":
        return {"center": True, "scale": True}
    affine = {"activation": "linear", "use_bias": True}
    if x["kind"] == "Dense":
        return affine | {"units": len(x["weights"][0][0]) if x["weights"] else 1}
    return affine if x["kind"].startswith("Conv") else {}


def _describe(x, new, sequential):
    if "description" in x["config"]:
        return x["config"]["description"]
    entry = {"class_name": x["kind"], "config": {"name": x["name"], "trainable": True}}
    entry["config"] |= _usual_settings(x) | x["config"]
    if sequential:
        return entry
    tensors = list(map(tensor, x["sources"]))
    call = {"args": [tensors], "kwargs": {}} if new else [[s, 0, 0, {}] for s in x["sources"]]
    return entry | {"name": x["name"], "inbound_nodes": [call] if x["sources"] else []}


def function(name, *arguments, **options):
    """`keras.ops.<name>` as Keras 3 saves it. An argument "x" is the model's input."""
    x = tensor("x")
    call = {"args": [x if item == "x" else item for item in arguments], "kwargs": {}}
    return {"class_name": name, "config": {"name": "f", **options}, "inbound_nodes": [call]}


def wrapped(name, node):
    """`tf.<name>` as Keras 2 saves it."""
    config = {"name": "f", "trainable": True, "function": name}
    return {"class_name": "TFOpLambda", "config": config, "inbound_nodes": [node]}


def write_function(path, description):
    return write_keras(path, [4], [layer("", "f", description=description)])


def bounds(start=None, stop=None):
    return {"start": start, "stop": stop, "step": None}
