"""The judge of DIFFERENT: a real input, replayed on both originals, with a gap beyond rounding."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.comparison.whole.noise import FLOAT32_FLOOR, FLOAT64_FLOOR, MARGIN, Storage, is_coarse
from netident.comparison.whole.passes import Widen
from netident.comparison.whole.trials import CHEAP, Pair, seconds
from netident.errors import InputError, MismatchError
from netident.model import AS_GOOD_AS_INFINITE, Interpreter, Node, Op, Program, Tensors, Weight
from netident.model.interpreter import one_draw
from netident.model.kernels import Multiply
from netident.model.quantisation import is_quantiser

_DRAWS = 3
"""Of jitter. Each costs a pass of both models, and `_HEADROOM` covers what three miss."""
_HEADROOM = 1.5
"""Over the largest effect of jitter that is already `MARGIN` times the rounding."""
_FAITHFUL = 2.0**6
"""Times its type's rounding: how far a runtime may be from our reading without a second look."""
_WORSE_CONDITIONED = 8.0
"""How many times as far as its original a quantised copy's rounding counts as moving an output."""
_LARGE_INPUTS = (1000.0, 30.0)
"""Times the usual deviation. An exponential leaves float32 at 88, and nothing else comes near."""
_MASKED_OUT = 1e4
"""A number this large may stand for infinity, as a masked score's does in 16 bits."""
_MORE_DRAWS = 24
"""Of those, for a cheap model. They find an overflow at one input in five 99 times in 100."""


class ModelWitness(NamedTuple):
    point: Tensors
    output: str
    place: tuple[int, ...]
    values: tuple[float, float]
    allowed: float

    @property
    def gap(self) -> float:
        gap = abs(self.values[0] - self.values[1])
        return math.inf if math.isnan(gap) else gap


class _Widening(Interpreter):
    def __init__(self, program: Program, multiply: Multiply, widen: Widen, nudge: float) -> None:
        """
        Args:
            nudge: A relative change to each quantiser's argument. It breaks exact ties, as the
                rounding of a runtime does.
        """
        super().__init__(program, multiply)
        self._widen, self._nudge = widen, nudge

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        if self._nudge and is_quantiser(self.program.nodes[index]):
            operands = [operands[0] * (1 + self._nudge)]
        return super().evaluate(index, operands)

    def widen(self, weight: Weight, block: np.ndarray) -> Floats:
        return self._widen(weight, block)


def _finite(x: np.ndarray) -> Floats:
    x = np.asarray(x).astype(np.float64)
    return np.where(np.abs(x) < AS_GOOD_AS_INFINITE, x, np.nan)


def _is_kept(value: Floats, recorded: np.ndarray) -> bool:
    """Whether a guard has its value. A real number that was read out has only to be close."""
    return np.allclose(value, recorded, rtol=0 if (recorded % 1 == 0).all() else 0.01)


def _pooled(errors: Floats) -> Floats:
    """No entry counts as quieter than the others of its row and of its column."""
    errors = np.nan_to_num(errors, posinf=1e100)
    if not errors.ndim or not errors.size:
        return errors
    squares = np.square(errors)
    columns = squares.mean(axis=tuple(range(errors.ndim - 1)))
    return np.maximum(errors, np.sqrt(np.maximum(squares.mean(axis=-1, keepdims=True), columns)))


class WitnessJudge:
    def __init__(self, pair: Pair, atol: float | None) -> None:
        self.pair, self.atol = pair, atol
        self.largest_gap = 0.0
        self._storages = Storage(exact=pair.exact), Storage(exact=pair.exact)

    def _names(self, side: int) -> Mapping[str, str]:
        return {a: (a, b)[side] for a, b in self.pair.outputs.items()}

    def native(self, point: Tensors) -> list[dict[str, Floats]]:
        """Both models' outputs, under A's names and in A's shapes."""
        a, b = (m.run(self.pair.domain.feed(k, point)) for k, m in enumerate(self.pair.models))
        return self.paired(a, b)

    def paired(self, a: Tensors, b: Tensors) -> list[dict[str, Floats]]:
        for first, second in self.pair.outputs.items():
            if np.size(a[first]) != np.size(b[second]):
                raise MismatchError(
                    f"The output {first} has shape {a[first].shape} in A "
                    f"and {b[second].shape} in B."
                )
        return [
            {x: _finite(own[name]).reshape(np.shape(a[x])) for x, name in self._names(k).items()}
            for k, own in enumerate((a, b))
        ]

    def score(self, outputs: list[dict[str, Floats]]) -> float:
        """The largest gap, relative to its output's size unless the question has an `atol`."""
        best = 0.0
        for name, a in outputs[0].items():
            gap = float(np.nan_to_num(np.abs(a - outputs[1][name])).max(initial=0))
            size = float(np.nan_to_num(np.abs(a)).max(initial=0))
            self.largest_gap = max(self.largest_gap, gap)
            best = max(best, gap if self.atol is not None else gap / (size or 1.0))
        return best

    def is_promising(self, score: float, point: Tensors) -> bool:
        if self.atol is not None or self.pair.exact:
            return score > (self.atol or 0.0)
        unit = max(self.pair.lower(side, point).arithmetic.relative for side in (0, 1))
        return score > 8 * unit

    def _interpreted(
        self,
        side: int,
        point: Tensors,
        like: Mapping[str, Floats],
        jitter: tuple[int, float] = (0, 0),
    ) -> dict[str, Floats]:
        program, storage = self.pair.lower(side, point), self._storages[side]
        feed = one_draw(self.pair.domain.feed(side, point))
        widen = storage.jittered(*jitter) if jitter[1] else storage.widen
        if jitter[1]:  # Inputs too, which stand in for constants that were rounded differently.
            rng, step = np.random.default_rng(jitter[0]), jitter[1] * self._floor / 2
            for name, x in feed.items():
                if x.dtype.kind not in "iub" and not np.isin(x, (0, 1)).all():
                    feed[name] = x.astype(np.float64) * (1 + step * rng.choice([-1, 1], x.shape))
        ends = {x: program.outputs[name] for x, name in self._names(side).items()}
        wanted = [*ends.values(), *(guard.node for guard in program.guards)]
        nudge = jitter[1] * FLOAT32_FLOOR / 2
        values = _Widening(program, self.pair.multiply, widen, nudge).run(feed, wanted)
        if any(not _is_kept(values[x.node][0], x.value) for x in program.guards):
            # Rounding could send the model down another branch, which may give anything.
            return {x: np.full(like[x].shape, np.inf) for x in ends}
        return {x: _finite(values[index]).reshape(like[x].shape) for x, index in ends.items()}

    @property
    def _floor(self) -> float:
        return FLOAT64_FLOOR if self.pair.floor == FLOAT64_FLOOR else FLOAT32_FLOOR

    def _shares_of_noise(self, point: Tensors) -> dict[int, float]:
        """By side, how much the effect of rounding on it counts.

        Rounding tips values of a quantised model over to the next step, and in a deep one that
        moves the outputs as far as quantising does. Against a model that has no steps, those are
        part of the difference and no excuse for it.
        """
        programs = [self.pair.lower(side, point) for side in (0, 1)]
        for side, own in enumerate(programs):
            is_smooth = not any(map(_has_steps, programs[1 - side].nodes))
            if is_smooth and any(map(is_quantiser, own.nodes)):
                return {1 - side: 1 + _WORSE_CONDITIONED}
        return {0: 1.0, 1: 1.0}

    def _noises(
        self, side: int, point: Tensors, ideal: Mapping[str, Floats]
    ) -> Iterator[dict[str, Floats]]:
        """How far jitter moves each output: the most so far, after each further draw."""
        programs = [self.pair.lower(k, point) for k in {side, *self._shares_of_noise(point)}]
        jumps = any(x.guards or any(map(_may_jump, x.nodes)) for x in programs)
        most = {name: np.zeros(x.shape) for name, x in ideal.items()}
        for draw in range(_DRAWS):
            # Near a tie, one of two opposite moves crosses it.
            for sign in (1, -1) if jumps else (1,):
                moved = self._interpreted(side, point, ideal, (draw, sign * MARGIN))
                for name, x in moved.items():
                    most[name] = np.fmax(most[name], np.abs(x - ideal[name]))
                    if jumps:  # Where one tie was crossed, another may be.
                        most[name] = np.full(x.shape, most[name].max(initial=0))
            yield most

    def judge(self, point: Tensors, native: list[dict[str, Floats]]) -> ModelWitness | None:
        ideal = [self._interpreted(side, point, native[0]) for side in (0, 1)]
        if any(np.isinf(x).any() for own in ideal for x in own.values()):
            return None
        gaps, allowed, shares = {}, {}, self._shares_of_noise(point)
        for name, a in native[0].items():
            real, exact = a - native[1][name], ideal[0][name] - ideal[1][name]
            errors = sum(n * np.abs(native[k][name] - ideal[k][name]) for k, n in shares.items())
            size = np.nan_to_num(np.abs(ideal[0][name]))
            gaps[name] = np.nan_to_num(np.minimum(np.abs(real), np.abs(exact)) * (real * exact > 0))
            allowed[name] = MARGIN * self._floor * _pooled(size)
            if self.atol is not None:
                allowed[name] = np.full(size.shape, self.atol)
            elif not self.pair.exact:
                allowed[name] = allowed[name] + 2 * _pooled(np.asarray(errors))
        found = _widest(gaps, allowed)
        if self.atol is None:
            noises = zip(*(self._noises(side, point, ideal[side]) for side in shares), strict=True)
            base = allowed
            while found is not None and (noise := next(noises, None)):
                weighted = list(zip(shares.values(), noise, strict=True))
                moves = {x: np.asarray(sum(n * own[x] for n, own in weighted)) for x in base}
                allowed = {x: base[x] + _HEADROOM * _pooled(moves[x]) for x in base}
                found = _widest(gaps, allowed)
        if found is None:
            return None
        name, index = found
        values = float(native[0][name][index]), float(native[1][name][index])
        return ModelWitness(point, name, index, values, float(allowed[name][index]))

    def misread(self, point: Tensors, native: list[dict[str, Floats]]) -> str | None:
        """Why a program cannot be trusted to be its model, if its outputs are not the runtime's."""
        for name, a in native[0].items():
            if (np.isnan(a) != np.isnan(native[1][name])).any():
                return f"on an ordinary input, {name} is finite in only one model's own runtime"
        for side in (0, 1):
            ideal = self._interpreted(side, point, native[0])
            unit = max(self.pair.lower(side, point).arithmetic.relative, 2.0**-24)
            noise = None
            for name, x in ideal.items():
                if (np.isnan(native[side][name]) & ~np.isnan(x)).any():
                    return f"{'AB'[side]} overflows on an ordinary input: {name} is not finite"
                error = np.nan_to_num(np.abs(x - native[side][name])).max(initial=0)
                if np.isinf(x).all() or error <= _FAITHFUL * unit * np.nan_to_num(np.abs(x)).max(
                    initial=0
                ):
                    continue
                noise = noise or next(self._noises(side, point, ideal))
                # Jitter follows the stored types, and the arithmetic may be coarser.
                typical = self._storages[side].typical_unit(self.pair.weights[side])
                limit = _FAITHFUL * max(1, unit / typical) * np.nanmax(noise[name])
                if error > min(limit, np.nanmax(np.abs(x)) / 2):
                    return (
                        f"{'AB'[side]}'s own runtime gives an output {name} that is {error:.2g} "
                        "from netident's reading of it, so the model is random or was misread"
                    )
        return None

    def lone_failure(self, point: Tensors, *, may_overflow: bool) -> ModelWitness | None:
        """An entry that is NaN or infinite in one runtime, and an ordinary number in the other.

        Args:
            may_overflow: Whether the input is one that 16-bit arithmetic need not bear.
        """
        outputs = [m.run(self.pair.domain.feed(k, point)) for k, m in enumerate(self.pair.models)]
        for name, other in self.pair.outputs.items():
            a = np.asarray(outputs[0][name]).astype(np.float64)
            both = a, np.asarray(outputs[1][other]).astype(np.float64).reshape(a.shape)
            for side, (own, partner) in enumerate((both, both[::-1])):
                limit = np.where(np.isnan(own), np.inf, _MASKED_OUT)
                is_lone = ~np.isfinite(own) & (np.abs(partner) < limit)
                if not is_lone.any():
                    continue
                if may_overflow and is_coarse(self.pair.lower(side, point).arithmetic):
                    continue
                place = tuple(map(int, np.unravel_index(is_lone.argmax(), a.shape)))
                values = float(both[0][place]), float(both[1][place])
                return ModelWitness(point, name, place, values, 0.0)
        return None

    def lone_overflow(self, point: Tensors) -> tuple[str, Tensors] | None:
        """Why and where one runtime fails on large inputs, as `exp(x) / sum(exp(x))` does.

        Sixteen-bit arithmetic overflows on them whatever the spelling, so it is not tried.
        """
        domain, rng = self.pair.domain, np.random.default_rng(self.pair.seed)
        programs = [self.pair.lower(side, point) for side in (0, 1)]
        if not domain.has("real") or any(is_coarse(x.arithmetic) for x in programs):
            return None
        # Behind a norm, size does not matter, and only some inputs give a score that overflows.
        has_softmax = any(node.op is Op.SOFTMAX for node in programs[0].nodes)
        draws = 1 + has_softmax * min(_MORE_DRAWS, int(CHEAP / seconds(programs[0]) / 4))
        for scale in _LARGE_INPUTS:
            points = (domain.draw(domain.sizes, rng, scale=scale) for _ in range(draws))
            found = {self._are_finite(x): x for x in points}
            if lone := next((x for x in sorted(found) if x[0] != x[1]), None):
                return (
                    f"the models match in exact arithmetic, but on an input {scale:,.0f} times "
                    f"the usual size the outputs are finite only in {'AB'[lone[1]]}"
                ), found[lone]
            if found.keys() == {(True, True)}:
                break
        return None

    def _are_finite(self, point: Tensors) -> tuple[bool, ...]:
        """For each model, in its own runtime. An input that one refuses shows nothing."""
        try:
            outputs = [
                m.run(self.pair.domain.feed(k, point)) for k, m in enumerate(self.pair.models)
            ]
        except InputError:
            return False, False
        return tuple(
            all(np.isfinite(own[name]).all() for name in self._names(k).values())
            for k, own in enumerate(outputs)
        )


def _has_steps(node: Node) -> bool:
    """Whether it may round real values, as a quantiser does."""
    if node.op is not Op.UNIT or not node.varies:
        return node.varies and node.op is Op.OPAQUE
    return is_quantiser(node) or node.detail.name in ("floor", "round", "trunc")


def _may_jump(node: Node) -> bool:
    is_choice = node.op is Op.RANK or (node.op is Op.UNIT and node.detail.is_test)
    return _has_steps(node) or (node.varies and is_choice)


def _widest(
    gaps: Mapping[str, Floats], allowed: Mapping[str, Floats]
) -> tuple[str, tuple[int, ...]] | None:
    best, found = 1.0, None
    for name, gap in gaps.items():
        ratios = np.asarray(gap / np.maximum(allowed[name], 1e-200))
        if ratios.size and ratios.max() > best:
            index = np.unravel_index(ratios.argmax(), ratios.shape)
            best, found = ratios.max(), (name, tuple(map(int, index)))
    return found
