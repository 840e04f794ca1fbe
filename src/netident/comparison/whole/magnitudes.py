"""Other sizes for the real inputs, where the usual ones would hide some of the first weights."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from netident.arrays import Floats
from netident.comparison.whole.domain import Domain, Magnitudes, stacked
from netident.comparison.whole.outline import Outline
from netident.model import Interpreter
from netident.model.gradients import gradient

_ORDINARY = 2.0**8
"""Pixels reach this. An example further from one than that costs the test as many digits."""
_QUIET = 2.0**-12
"""Of the first units' inputs. The weights of a fainter feature would be tested to under three
digits."""
_LARGEST = 1e12
"""As for dense networks. Weights that need larger inputs to matter have faded in training."""
_DRAWS = 4
"""Of random gradients, so that no feature seems faint by chance."""


def other_magnitudes(
    domain: Domain, outlines: Sequence[Outline], rng: np.random.Generator
) -> Iterator[Magnitudes]:
    """Size one after an example that is far from it, and then each faint feature made larger."""
    reals = [x for x in domain.variables if x.values.role == "real"]
    choices: list[Magnitudes] = [{x.name: x.values[1:] for x in reals}] if reals else []
    if any(not 1 / _ORDINARY < x.values.second <= _ORDINARY - abs(x.values.first) for x in reals):
        choices.append({x.name: (0.0, 1.0) for x in reals})
        yield choices[-1]
    for usual in choices:
        points = stacked([domain.draw(domain.sizes, rng, magnitudes=usual) for _ in range(_DRAWS)])
        pulls = [_pulls(own, domain.feed(k, points), rng) for k, own in enumerate(outlines)]
        raised, is_new = dict(usual), False
        for x in (x for x in reals if x.ports[0] and x.ports[1]):
            a, b = (pulls[k].get(port.name) for k, port in enumerate(x.ports) if port)
            if a is None or b is None:
                continue
            b = b.transpose(np.argsort(x.order)) if x.order else b
            pull, (mean, deviation) = _by_feature(np.maximum(a, b)), usual[x.name]
            is_faint = (pull * deviation < _QUIET) & (pull * _LARGEST > 1)
            raised[x.name] = mean, np.where(is_faint, 1 / pull, deviation)
            is_new |= bool(is_faint.any())
        if is_new:
            yield raised


def _pulls(
    outline: Outline, feed: dict[str, np.ndarray], rng: np.random.Generator
) -> dict[str, Floats]:
    """How far each entry of each input moves the first units' inputs, as a share of their size."""
    # A unit ahead of all weights, such as a ReLU of the input, passes its size on.
    units = {k for k in outline.free if outline.weighted[k]}
    program, later = outline.program, set(units)
    reached = {k for k in program.inputs.values() if program.nodes[k].kind == "float"}
    for index, node in enumerate(program.nodes):
        if not later.isdisjoint(node.operands):
            later.add(index)
        if node.kind == "float" and not reached.isdisjoint(node.operands):
            reached.add(index)
    wanted = [x for k in units for x in program.nodes[k].operands]
    ends = {*wanted, *program.outputs.values()} & (reached - later)
    interpreter, found = Interpreter(program), dict[str, Floats]()
    values = interpreter.run(feed, program.ancestors(ends))
    for end in sorted(ends):
        seed, size = rng.standard_normal(values[end].shape), np.sqrt(np.mean(values[end] ** 2))
        for name, slopes in gradient(interpreter, values, end, seed).items():
            pull = np.nan_to_num(np.sqrt(np.mean(slopes**2, axis=0)) / size)
            found[name] = np.maximum(found.get(name, 0.0), pull)
    return found


def _by_feature(pull: Floats) -> Floats:
    """Any axis may be the one that runs over features, so each entry gets its faintest slice."""
    axes = set(range(pull.ndim))
    slices = [np.sqrt(np.mean(pull**2, axis=tuple(axes - {k}), keepdims=True)) for k in axes]
    return reduce(np.minimum, slices) if slices else pull
