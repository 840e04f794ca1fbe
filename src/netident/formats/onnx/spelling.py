"""Each activation in ONNX operators for which onnxruntime has kernels.

Where no standard operator serves, the activation becomes a local function of the model, which any
runtime expands. On reading, a function counts as that activation only if its body is the one
written here: its name alone proves nothing.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from netident.activations import Activation, get_activation
from netident.activations.identifiable import IdentifiableActivation, series, shifts
from netident.errors import InputError
from netident.formats.onnx.builder import OPSET, GraphBuilder, Tensor

DOMAIN = "netident"


def standard(activation: Activation, x: Tensor) -> Tensor | None:
    """The activation in the operators that other tools expect, if they run in this type."""
    op, given = x.op, dict(activation.parameters)
    match activation.name, op.dtype:
        case "identity", _:
            return x
        case "relu" | "tanh" | "sigmoid", _:
            return op(activation.name.capitalize(), x)
        case "clipped_relu" | "clipped_identity", _:
            return op("Clip", x, *activation.breakpoints)
        case "softplus" | "softsign", "float32":
            return op(activation.name.capitalize(), x)
        case "leaky_relu", "float32":
            return op("LeakyRelu", x, alpha=given["slope"])
        case "elu", "float32":
            return op("Elu", x, alpha=given.get("alpha", 1.0))
        case "arctan", "float32":
            return op("Atan", x)
        case "gelu", "float32":
            return op("Gelu", x)
        case "gelu_tanh", "float32":
            return op("Gelu", x, approximate="tanh")
        case "silu", "float32":
            return x * op("Sigmoid", x)
    return None


def as_function(activation: Activation, name: str) -> onnx.FunctionProto:
    """A function from float64 to float64, accurate to a few roundings."""
    return _function(name, activation.portable_spec, lambda x: _spell(activation, x))


def _function(name: str, spec: str, body: Callable[[Tensor], Tensor]) -> onnx.FunctionProto:
    op = GraphBuilder("float64", {"x", "y"})
    op("Identity", body(Tensor(op, "x")), output="y")
    constants = [helper.make_node("Constant", [], [x.name], value=x) for x in op.initializers]
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_function(
        DOMAIN,
        name,
        ["x"],
        ["y"],
        constants + op.nodes,
        opsets,
        doc_string=spec,
    )


def spelled_activation(function: onnx.FunctionProto) -> Activation | None:
    try:
        activation = get_activation(function.doc_string)
        expected = [as_function(activation, function.name)]
    except InputError:
        return None
    if activation.name == "arctan":  # As netident 0.1.0 wrote it.
        expected.append(_function("", "", lambda x: _arctan(x, partial(x.op, "Cos"))))
    return activation if any(_same_body(function, other) for other in expected) else None


def _same_body(found: onnx.FunctionProto, expected: onnx.FunctionProto) -> bool:
    return (
        (found.input, found.output) == (expected.input, expected.output)
        and len(found.node) == len(expected.node)
        and all(map(_same_node, found.node, expected.node))
    )


def _same_node(found: onnx.NodeProto, expected: onnx.NodeProto) -> bool:
    if found == expected:
        return True
    outline = found.domain, found.op_type, found.output, [x.name for x in found.attribute]
    if outline != ("", "Constant", expected.output, ["value"]) or expected.op_type != "Constant":
        return False
    # Another machine's exp may round the last bit of a constant the other way.
    a, b = (numpy_helper.to_array(node.attribute[0].t) for node in (found, expected))
    return (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, rtol=2**-50, atol=0)


def _spell(activation: Activation, x: Tensor) -> Tensor:
    if (result := standard(activation, x)) is not None:
        return result
    if isinstance(activation, IdentifiableActivation):
        return _identifiable(x, activation.series)
    if activation.name not in _SPELLINGS:
        raise InputError(f"ONNX cannot express {activation}. Write .safetensors or .npz instead.")
    return _SPELLINGS[activation.name](x, **dict(activation.parameters))


def _log1p(x: Tensor) -> Tensor:
    """The second term restores what rounding `1 + x` has lost."""
    total = 1 + x
    return x.op("Log", total) + (x - (total - 1)) / total


def _excess(x: Tensor) -> Tensor:
    """`softplus(x) - relu(x)`."""
    return _log1p(x.op("Exp", -abs(x)))


def _soft_clipping(x: Tensor, a: float) -> Tensor:
    if a < 1:  # The two excesses would cancel.
        return _log1p(math.expm1(a) * x.op("Sigmoid", a * (x - 1))) / a
    return x.op("Clip", x, 0, 1) + (_excess(a * x) - _excess(a * (x - 1))) / a


def _elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    left = x.op("Min", x, 0)
    expm1 = x.op("Tanh", left * 0.5) * (x.op("Exp", left) + 1)
    return x.op("Relu", x) + alpha * expm1


def _gate(x: Tensor, argument: Tensor) -> Tensor:
    """`x * sigmoid(argument)`. Spelled with Sigmoid, onnxruntime fuses it to a float32 kernel."""
    return x / (1 + x.op("Exp", x.op("Min", -argument, 709)))


def _gelu(x: Tensor) -> Tensor:
    """The midpoint rule, with its pole term, on the integral of `exp(-t**2) / (t**2 + z**2)`.

    That gives erfc(z) to within `exp(-(pi / step)**2)`, which is below float64 rounding.
    """
    step = 0.5
    size = x.op("Min", abs(x), 40)
    z = size * math.sqrt(0.5)
    square = z * z
    nodes = [((k + 0.5) * step) ** 2 for k in range(13)]
    terms = x.op("Sum", *(math.exp(-node) / (square + node) for node in reversed(nodes)))
    pole = 1 / (1 + x.op("Exp", z * (2 * math.pi / step)))
    half_erfc = z * (step / math.pi) * x.op("Exp", -square) * terms + pole
    return x.op("Relu", x) - size * half_erfc


def _arctan(x: Tensor, cosine: Callable[[Tensor], Tensor]) -> Tensor:
    """Correct the float32 angle by the tangent of its error, which leaves the cube of that."""
    x = x.op("Clip", x, -1e30, 1e30)
    angle = x.op("Atan", x.cast("float32")).cast("float64")
    sin, cos = x.op("Sin", angle), cosine(angle)
    return angle + (x * cos - sin) / (cos + x * sin)


def _cosine(x: Tensor) -> Tensor:
    """onnxruntime 1.22 has Sin in float64, but not Cos."""
    return x.op("Sin", x + math.pi / 2)


def _isru(x: Tensor, a: float) -> Tensor:
    x = x.op("Clip", x, -1e100, 1e100)
    return x / x.op("Sqrt", 1 + a * x * x)


def _identifiable(x: Tensor, terms: series.Series) -> Tensor:
    """The steps near `x`, along a new last axis. Those further left add up to the target."""
    op, target, last = x.op, get_activation(terms.target.spec), x.op.integers([-1])

    def level(k: Tensor) -> Tensor:
        return _spell(target, terms.beta * k)

    t = op("Unsqueeze", op("Clip", x, -series.FAR, series.FAR) / terms.beta, last)
    centre = op("Round", t)
    k = centre + series.NEIGHBOURS
    rank = op("Min", 2 * abs(k) + op("Clip", 1 + -k, 0, 1), 100)
    distances = (t - centre) - series.NEIGHBOURS - op("Exp", rank * -math.log(math.pi))
    steps = (op("Tanh", series.GAIN * distances) + np.where(series.NEIGHBOURS > 0, 1, -1)) * 0.5
    core = series.CORE_INDICES + shifts.offsets(series.CORE_INDICES)
    nudges = (op("Tanh", series.GAIN * (t - core)) + 1) * (terms.core_nudges / 2)
    total = op("ReduceSum", (level(k + 0.5) - level(k - 0.5)) * steps, last)
    return op("Squeeze", total + op("ReduceSum", nudges, last) + level(centre + 0.5), last)


_SPELLINGS: dict[str, Callable[..., Tensor]] = {
    "leaky_relu": lambda x, slope: x.op("Max" if slope < 1 else "Min", x, slope * x),
    "elu": _elu,
    "softplus": lambda x: x.op("Relu", x) + _excess(x),
    "silu": lambda x: _gate(x, x),
    "gelu": _gelu,
    "gelu_tanh": lambda x: _gate(x, 2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)),
    "arctan": lambda x: _arctan(x, _cosine),
    "softsign": lambda x: x / (1 + abs(x)),
    "isru": _isru,
    "soft_clipping": _soft_clipping,
}
