"""Which versions of the standard operators can be read."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import onnx

from netident.errors import InputError
from netident.formats.onnx.ports import ML_DOMAIN

if TYPE_CHECKING:
    from netident.formats.onnx.nodes import OnnxNode

_OLDEST = 6
"""Earlier opsets give shapes and types as attributes of other forms, which the reader does not
know."""
_NEWEST = {"": 29, ML_DOMAIN: 5}
"""The operators were checked against the specification up to here. A later opset can give one
another meaning, as 29 did to Gemm."""


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for entry in imports:
        domain = "" if entry.domain == "ai.onnx" else entry.domain
        if opsets.setdefault(domain, entry.version) != entry.version and domain in _NEWEST:
            raise InputError(f"it names both opset {opsets[domain]} and opset {entry.version}.")
    if "" not in opsets:
        raise ValueError("it names no opset")
    if opsets[""] < _OLDEST:
        raise InputError(
            f"opset {opsets['']} is older than {_OLDEST}. "
            "Upgrade the model with onnx.version_converter."
        )
    return opsets


def check_version(node: "OnnxNode", opsets: dict[str, int]) -> None:
    """A later opset is read only where the installed `onnx` shows the operator to be unchanged."""
    domain, _, operator = node.operator.rpartition(".")
    if domain not in _NEWEST or (opset := opsets.get(domain, 0)) <= _NEWEST[domain]:
        return
    installed = onnx.defs.onnx_ml_opset_version() if domain else onnx.defs.onnx_opset_version()
    if (
        opset > installed
        or not onnx.defs.has(operator, domain)
        or onnx.defs.get_schema(operator, opset, domain).since_version > _NEWEST[domain]
    ):
        raise InputError(
            f"{node} is of opset {opset}, and netident knows its meaning up to {_NEWEST[domain]}. "
            "Export the model with an earlier opset, or upgrade onnx and netident."
        )
