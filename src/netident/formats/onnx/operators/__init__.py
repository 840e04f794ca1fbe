"""What each ONNX operator does to signals and constants."""

from dataclasses import replace
from typing import Any

from netident.formats.onnx.compounds import COMPOUNDS, Compound, UnsupportedError

# Importing a group of operators enters them in the table.
from netident.formats.onnx.operators import activations, arithmetic, movement, windows  # noqa: F401
from netident.formats.onnx.operators.call import OPERATORS, DenseCall
from netident.formats.onnx.operators.constants import ON_CONSTANTS
from netident.formats.onnx.operators.quantised import on_quantised, takes_quantised
from netident.formats.tracing import NotAffineError, Signal

__all__ = ["DenseCall", "evaluate"]


def evaluate(call: DenseCall) -> Any:
    """The node's result, or a list of them."""
    name = call.node.operator
    if name in COMPOUNDS:
        return _expanded(call)
    if name in ON_CONSTANTS and not any(isinstance(value, Signal) for value in call.values):
        return ON_CONSTANTS[name](*call.operands())
    if name not in OPERATORS:
        raise NotAffineError("it is no affine step or activation that netident knows.")
    return on_quantised(call, evaluate) if takes_quantised(call) else OPERATORS[name](call)


def _expanded(call: DenseCall) -> Any:
    def apply(operator: str, /, *inputs: Any, **attributes: Any) -> Any:
        node = replace(call.node, operator=operator, attributes=attributes)
        return evaluate(replace(call, node=node, values=inputs))

    try:
        compound = Compound(call.values, call.node.attributes, apply, call.constant)
        return COMPOUNDS[call.node.operator](compound)
    except UnsupportedError:
        raise NotAffineError("netident does not know it with these inputs and settings.") from None
