"""The label output of a scikit-learn classifier, which follows from its probabilities."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx

from netident.formats.onnx.nodes import OnnxNode
from netident.formats.records import LabelOutput

_PASSES = ("Identity", "Reshape", "Cast")


def split_classifier(
    outputs: Sequence[onnx.ValueInfoProto],
    producers: Mapping[str, OnnxNode],
    constant: Callable[[str], np.ndarray | None],
) -> tuple[str, LabelOutput] | None:
    """The tensor of probabilities, if the other output is only the class of their largest."""
    if len(outputs) != 2:
        return None

    def origin(name: str, passes: Sequence[str]) -> str:
        for _ in producers:
            node = producers.get(name)
            if node is None or node.operator not in passes or not node.inputs:
                break
            if node.operator == "Cast" and node.attributes.get("to") != onnx.TensorProto.INT64:
                break
            name = node.inputs[0]
        return name

    label, scores = (info.name for info in outputs)
    zipper = producers.get(origin(scores, ["Identity"]))
    zipped = zipper is not None and zipper.operator == "ai.onnx.ml.ZipMap"
    tensor = zipper.inputs[0] if zipper is not None and zipped else scores
    lookup = producers.get(origin(label, _PASSES))
    if lookup is None or lookup.operator not in ("ai.onnx.ml.ArrayFeatureExtractor", "Gather"):
        return None
    classes, largest = constant(lookup.inputs[0]), producers.get(lookup.inputs[1])
    if (
        classes is None
        or classes.ndim != 1
        or classes.dtype.kind not in "iO"
        or largest is None
        or largest.operator != "ArgMax"
        or largest.attributes.get("axis") not in (1, -1)
        or origin(largest.inputs[0], ["Identity"]) != origin(tensor, ["Identity"])
    ):
        return None
    return tensor, LabelOutput(label, tuple(classes.tolist()), scores if zipped else None)
