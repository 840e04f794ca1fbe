"""Activations that are written as a choice between two branches, brought to their usual form."""

from netident.model.program import Op
from netident.model.recorder import Value

_LINEAR_SOFTPLUS = 16.0
"""From here on, softplus is its argument to float32's precision."""
_SAME_SLOPE = 1e-6
"""Exporters round softplus's beta and its reciprocal to float32, each on its own."""


def _affine(x: Value) -> tuple[Value, float, float]:
    """`x` as `source * slope + shift`, with scalars."""
    operands, b = x.operands, x.builder
    if x.node.op is Op.RESHAPE and operands[0].shape == x.shape:
        return _affine(operands[0])
    if x.node.op in (Op.ADD, Op.MUL):
        moving, fixed = sorted(operands, key=lambda each: not each.varies)
        if (number := b.scalar(fixed)) is not None and moving.shape == x.shape:
            source, slope, shift = _affine(moving)
            if x.node.op is Op.ADD:
                return source, slope, shift + number
            return source, slope * number, shift * number
    return x, 1.0, 0.0


def _is_multiple(x: Value, source: Value) -> bool:
    own, _, shift = _affine(x)
    factors = [each for each in own.operands if each.varies] if own.node.op is Op.MUL else []
    return not shift and (
        own.index == source.index or (len(factors) == 1 and _is_multiple(factors[0], source))
    )


def _at(x: Value, source: Value, replacement: Value) -> Value:
    """A multiple of `source`, as the same multiple of something else."""
    if x.index == source.index:
        return replacement
    operands = [_at(each, source, replacement) if each.varies else each for each in x.operands]
    return x.builder.emit(x.node.op, operands, x.node.detail, x.shape, x.kind)


def as_activation(condition: Value, x: Value, y: Value) -> Value | None:
    """`where(condition, x, y)` without its test, if it is a leaky ReLU or a softplus."""
    b, (test, sign, _) = condition.builder, _affine(condition)
    if (
        abs(sign) != 1
        or test.node.op is not Op.UNIT
        or test.node.detail.name != "positive"
        or not test.varies
    ):
        return None
    source, slope, shift = _affine(test.operands[0])
    if not slope:
        return None
    above, below = (x, y) if sign * slope > 0 else (y, x)
    if not shift and all(_is_multiple(z, source) or b.scalar(z) == 0 for z in (x, y)):
        positive = b.unit("relu", source)
        parts = (above, positive), (below, source - positive)
        return sum((_at(z, source, part) for z, part in parts if z.varies), positive * 0)
    curve, outer, level = _affine(below)
    if curve.node.op is Op.UNIT and curve.node.detail.name == "softplus" and not level:
        argument, inner, offset = _affine(curve.operands[0])
        line, rise, height = _affine(above)
        is_same = source.index == argument.index == line.index and not (offset or height)
        if (
            is_same
            and abs(outer * inner - rise) < _SAME_SLOPE * rise
            and -shift / slope * inner >= _LINEAR_SOFTPLUS
        ):
            return below
    return None
