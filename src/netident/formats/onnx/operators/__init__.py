"""What each ONNX operator does to signals and constants."""

from typing import Any

# Importing a group of operators enters them in the table.
from netident.formats.onnx.operators import activations, arithmetic, movement, windows  # noqa: F401
from netident.formats.onnx.operators.call import OPERATORS, DenseCall
from netident.formats.onnx.operators.constants import ON_CONSTANTS
from netident.formats.tracing import NotAffineError, Signal

__all__ = ["DenseCall", "evaluate"]


def evaluate(call: DenseCall) -> Any:
    """The node's result, or a list of them."""
    name = call.node.operator
    if name in ON_CONSTANTS and not any(isinstance(value, Signal) for value in call.values):
        return ON_CONSTANTS[name](*call.operands())
    if name not in OPERATORS:
        raise NotAffineError("it is neither affine nor an activation that netident knows.")
    return OPERATORS[name](call)
