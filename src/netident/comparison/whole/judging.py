"""One trial: both programs run in lockstep, and every unit is held to its own noise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.comparison.whole import sites
from netident.comparison.whole.defined import may_be_undefined
from netident.comparison.whole.noise import FLOAT64_FLOOR, MARGIN, Storage, jitter_unit
from netident.comparison.whole.passes import Pass, Perturbation, Rerun, Setup, Site
from netident.comparison.whole.pool import Pool
from netident.comparison.whole.shifts import only_shifts_softmaxes
from netident.comparison.whole.sites import Layout, UnitSymmetry
from netident.model import AS_GOOD_AS_INFINITE, Op

OUTPUT = "output"
_NOISE_DRAWS = 8
"""Errors that share one cause, such as a rounded scalar, can cancel in a single draw."""
_HOPELESS, _MARGINAL = 30.0, 3.0
"""No further draw raises the noise by the first factor, nor by the second once there are three."""
_CONDITIONING = 8.0
"""The worse-conditioned model counts as at most this many times worse, as for dense networks."""
_HARD = AS_GOOD_AS_INFINITE
"""How far a unit without a partner is perturbed: so far that only a weight of zero hides it."""
_FLUSHED = 2.0**10
"""A unit within this many times a type's smallest number may be zero in the other model."""
_UNROUNDED = 0.01
"""Real rounding gives about 0.4 of the jitter's effect."""
_TINY = np.finfo(float).tiny


class Stage(NamedTuple):
    """One site of a comparison. The figures are relative, and those of its worst unit."""

    a: str
    b: str
    kind: str
    mismatch: float
    allowed: float


class UnmatchedUnits(NamedTuple):
    """The first units that matter and have no partner, or the first output that differs."""

    side: int
    site: Site
    rows: Ints
    partner: Site | None


class Lockstep:
    """Runs both passes on creation.

    Attributes:
        sites: Of each model, in running order, with the outputs last.
    """

    def __init__(
        self,
        setups: Sequence[Setup],
        output_names: Sequence[Sequence[str]],
        storages: Sequence[Storage],
        floor: float,
        seed: int,
    ) -> None:
        """
        Args:
            floor: The relative mismatch that is allowed without measuring any noise.
        """
        self.storages, self.floor, self.seed = storages, floor, seed
        weights = [setup.outline.program.weights for setup in setups]
        self._units = [s.typical_unit(own) for s, own in zip(storages, weights, strict=True)]
        self._precisions = {storages[k].precision(x) for k in (0, 1) for x in weights[k]}
        self._unit = max([*self._units, *map(jitter_unit, self._precisions)])
        # Clones are found more surely in the model that follows, so the wider one does.
        widths = [
            sum(math.prod(s.outline.program.nodes[k].shape) for k in s.outline.free) for s in setups
        ]
        self.leader = int(widths[1] < widths[0])
        pool, passes = Pool(seed, is_exact=floor == FLOAT64_FLOOR), {}
        for side in (self.leader, 1 - self.leader):
            clones = max(floor, 2 * self._units[side]), floor
            passes[side] = Pass(setups[side], pool, clones, leads=side == self.leader)
            passes[side].go()
        self.passes = passes[0], passes[1]
        self.ends = [
            [self._output_site(side, k, name) for k, name in enumerate(output_names[side])]
            for side in (0, 1)
        ]
        for a, b in zip(*self.ends, strict=True):
            a.mismatch = b.mismatch = np.nan_to_num(np.abs(a.sketch - b.sketch).max(1), nan=np.inf)
        self.sites = [[*self.passes[k].sites.values(), *self.ends[k]] for k in (0, 1)]
        self._noise = {site: np.zeros(len(site.size)) for own in self.sites for site in own}
        self.allowed: dict[Site, Floats] = {}
        self.needed_noise = False
        self._allow()

    def _output_rows(self, side: int, number: int, values: Mapping[int, Floats]) -> Floats:
        """Both models' outputs are laid out as A's."""
        first = self.passes[0].setup
        index, value = first.ends[number], values[self.passes[side].setup.ends[number]]
        shape = first.outline.program.nodes[index].shape
        draws = max(len(x) for x in first.inputs.values())
        value = np.broadcast_to(value.reshape(len(value), *shape), (draws, *shape))
        return Layout.of(len(shape), first.outline.channels[index]).rows(value)

    def _output_sketch(self, side: int, number: int, values: Mapping[int, Floats]) -> Floats:
        rows = self._output_rows(side, number, values)
        # Logits are often masked with an infinity, or with the least number of their type.
        if rows.size and rows.min() < -AS_GOOD_AS_INFINITE:
            rows = np.where(rows < -AS_GOOD_AS_INFINITE, -math.pi, rows)
        return sites.sketch(rows, self.seed) if rows.size else np.zeros((1, 1))

    def _output_site(self, side: int, number: int, name: str) -> Site:
        own = self.passes[side]
        sketch, index = self._output_sketch(side, number, own.outputs), own.setup.ends[number]
        if not np.isfinite(sketch).all():
            own.not_finite = own.not_finite or name
        is_whole = own.program.nodes[index].kind != "float"
        never = np.zeros(len(sketch), dtype=bool)
        layout = Layout((), ())
        return Site(
            index, name, OUTPUT, layout, UnitSymmetry(), sketch.shape[1], sketch, never, is_whole
        )

    def _moved(self, side: int, rerun: Rerun) -> Iterator[tuple[Site, Floats]]:
        rerun.go()
        for index, moved in rerun.moved.items():
            yield self.passes[side].sites[index], moved
        for number, site in enumerate(self.ends[side]):
            moved = np.abs(self._output_sketch(side, number, rerun.outputs) - site.sketch)
            yield site, np.nan_to_num(moved.max(axis=1), nan=np.inf)

    def partners(self, side: int, site: Site) -> Iterator[tuple[int, Site, Ints, Ints]]:
        """The other site's side, that site, some units of this one, and their partners there."""
        if site.kind == OUTPUT:
            rows = np.arange(len(site.size))
            yield 1 - side, self.ends[1 - side][self.ends[side].index(site)], rows, rows
        for group, rows, partners in site.links:
            yield group.side, self.passes[group.side].sites[group.node], rows, group.rows[partners]

    def _allow(self) -> None:
        for side, own in enumerate(self.sites):
            for site in own:
                noise = self._noise[site].copy()
                for other_side, other, rows, partners in self.partners(side, site):
                    scale = np.abs(site.scale[rows])
                    pair = (side, noise[rows]), (other_side, scale * self._noise[other][partners])
                    caps = (
                        _CONDITIONING * self._unit / self._units[k] * np.maximum(x, np.median(x))
                        for k, x in pair
                    )
                    noise[rows] = np.minimum.reduce([pair[0][1] + pair[1][1], *caps])
                floor = FLOAT64_FLOOR if site.is_whole else self.floor
                self.allowed[site] = floor * site.size + MARGIN * noise

    def _beyond(self, site: Site) -> Bools:
        """The units whose mismatch calls for more noise. No noise gives a stranger a partner."""
        return (site.mismatch > self.allowed[site]) & ~(site.is_displaced | site.is_surplus)

    def fits(self) -> bool:
        """Whether every partner is within what is allowed so far."""
        return not any(self._beyond(site).any() for own in self.sites for site in own)

    def is_near(self) -> bool:
        """Whether the first mismatch is small enough for noise of the types in use to explain."""
        return self._first_excess() <= _HOPELESS

    def shows_rounding(self) -> bool:
        """Whether the first sites that 16-bit rounding would move have moved by about that much."""
        side = 1 - self.leader
        shares = [
            np.median(site.mismatch / np.maximum(self.allowed[site] / MARGIN, _TINY))
            for site in self.sites[side]
            if np.median(self.allowed[site] / np.maximum(site.size, _TINY)) > self._unit / 2
            and np.median(site.mismatch) > FLOAT64_FLOOR * np.median(site.size)  # It reads weights.
            and all(other != side for other, *_ in self.partners(side, site))
        ]
        return bool(min(shares[:3], default=1) > _UNROUNDED)

    def measure_noise(self) -> None:
        """Run each model against itself with jittered weights, until that explains the mismatch."""
        for draw in range(_NOISE_DRAWS):
            if self.fits() or (
                draw and self._first_excess() > (_HOPELESS if draw < 3 else _MARGINAL)
            ):
                return
            self.needed_noise = True
            for side in (0, 1):
                rerun = Rerun(self.passes[side], self.storages[side].jittered(self.seed + draw))
                for site, moved in self._moved(side, rerun):
                    moved = np.where(np.isfinite(moved), moved, 0)
                    # A unit with few entries can be quiet by luck, which its neighbours show.
                    usual = np.median(moved / np.maximum(site.size, _TINY)) * site.size
                    self._noise[site] = np.maximum.reduce([self._noise[site], moved, usual])
            self._allow()

    def first_mismatch(self) -> UnmatchedUnits | None:
        """Whether or not it matters."""
        for site in self.sites[1 - self.leader]:
            if (rows := np.flatnonzero(self._beyond(site))).size:
                return UnmatchedUnits(1 - self.leader, site, rows, None)
        return None

    def _first_excess(self) -> float:
        if (found := self.first_mismatch()) is None:
            return 0.0
        excess = found.site.mismatch / np.maximum(self.allowed[found.site], _TINY)
        return float(np.median(excess[found.rows]))

    def _bad_units(self) -> tuple[dict[Site, Bools], dict[Site, Ints]]:
        """The units with no partner in the other model, and a label for each set of clones."""
        close = {
            x: (x.mismatch <= self.allowed[x]) & ~x.is_displaced for own in self.sites for x in own
        }
        claims: dict[object, Ints] = {}
        for side, own in enumerate(self.sites):
            for site in own:
                for group, rows, partners in site.links:
                    counts = claims.setdefault(group, np.zeros((2, len(group.rows)), dtype=np.intp))
                    np.add.at(counts[side], partners[close[site][rows]], 1)
        starts = dict(
            zip(claims, np.cumsum([0, *(x.shape[1] for x in claims.values())]), strict=False)
        )
        bad, labels = {}, {}
        for side, own in enumerate(self.sites):
            for site in own:
                bad[site], labels[site] = ~close[site], np.full(len(site.size), -1)
                for group, rows, partners in site.links:
                    bad[site][rows] |= claims[group][1 - side, partners] == 0
                    has_clones = close[site][rows] & (claims[group][side, partners] > 1)
                    labels[site][rows[has_clones]] = starts[group] + partners[has_clones]
        return bad, labels

    def failure(self) -> UnmatchedUnits | None:
        """None if the outputs agree, and nothing reads the units that have no partner."""
        bad, labels = self._bad_units()
        found = []
        for side in (1 - self.leader, self.leader):
            suspects = [site for site in self.sites[side] if bad[site].any()]
            # The first `low` of them are harmless, and the first `high` are not.
            low, high = 0, len(suspects) + 1
            while high - low > 1:
                # Usually all are harmless, or else the very first is not.
                count = len(suspects) if high > len(suspects) else (low + high) // 2 if low else 1
                if self._matter(side, suspects[:count], bad, labels):
                    high = count
                else:
                    low = count
            if low < len(suspects):
                site = suspects[low]
                found.append(UnmatchedUnits(side, site, np.flatnonzero(bad[site]), None))
        if not found:
            return None
        first = min(found, key=lambda x: self._depth(x, bad))
        other = next((x for x in found if x is not first), None)
        is_added = self._surplus(first) and not (other and self._surplus(other))
        # What was added replaces nothing, and a unit that is far off can resemble a stranger.
        if other is not None and (other.site.kind == first.site.kind or not is_added):
            lag = self._depth(other, bad)[1] - self._depth(first, bad)[1]
            if lag <= 2 and (other.site.kind == OUTPUT) == (first.site.kind == OUTPUT):
                return first._replace(partner=other.site)
        linked = [
            (np.isin(rows, first.rows).sum(), len(rows), site)
            for side, site, rows, _ in self.partners(first.side, first.site)
            if side != first.side
        ]
        return first._replace(partner=max(linked, key=lambda x: x[:2])[2] if linked else None)

    def _depth(self, failure: UnmatchedUnits, bad: Mapping[Site, Bools]) -> tuple[bool, int, bool]:
        """By how many sound sites come before it, which is comparable between the models."""
        own = self.sites[failure.side]
        sound = sum(not bad[x].any() for x in own[: own.index(failure.site)])
        return failure.site.kind == OUTPUT, sound, not self._surplus(failure)

    def _surplus(self, failure: UnmatchedUnits) -> bool:
        """Whether its model has more sites of its kind than the other does."""
        counts = [sum(x.kind == failure.site.kind for x in own) for own in self.sites]
        return counts[failure.side] > counts[1 - failure.side]

    def _matter(
        self,
        side: int,
        some: Sequence[Site],
        bad: Mapping[Site, Bools],
        labels: Mapping[Site, Ints],
    ) -> bool:
        """Whether perturbing the bad units of these sites moves a good unit or an output."""
        own, perturbations = self.passes[side], {}
        smallest = _FLUSHED * max((x.absolute for x in self._precisions), default=0.0)
        if any(site.kind == OUTPUT for site in some):
            return True
        for site in (x for x in own.sites.values() if bad[x].any()):
            node = own.program.nodes[site.node]
            is_last = len(node.shape) - 1 in site.layout.channels
            if (
                site in some
                and is_last
                and node.op in (Op.SOFTMAX, Op.RANK)
                and not bad[site].all()
            ):
                return True  # The other entries of a row depend on these.
            if site in some and may_be_undefined(own.program, site.node):
                return True  # Even a weight of zero passes on a NaN.
            if node.op is Op.MAX and only_shifts_softmaxes(own.program, site.node):
                continue
            sizes = np.full(len(site.size), _HARD)
            sizes[(labels[site] >= 0) | (site.size < smallest)] = 1
            # Later bad units pass the perturbation on, or they would screen the earlier ones.
            once = np.nextafter(self.allowed[site], np.inf) * (site not in some)
            perturbations[site.node] = Perturbation(sizes * bad[site], labels[site], once)
        for site, moved in self._moved(side, Rerun(own, own.setup.widen, perturbations)):
            is_watched = np.ones_like(bad[site]) if site.kind == OUTPUT else ~bad[site]
            if (is_watched & (moved > self.allowed[site])).any():
                return True
        return False

    def profile(self) -> tuple[Stage, ...]:
        stages, side = [], 1 - self.leader
        for site in self.sites[side]:
            mismatch, names = site.mismatch.copy(), {side: site.name, self.leader: ""}
            for other_side, other, rows, _ in self.partners(side, site):
                if other_side == side:
                    mismatch[rows] = np.inf
                else:
                    names[other_side] = other.name
            worst = np.argmax(mismatch / np.maximum(self.allowed[site], _TINY))
            size = site.size[worst] or 1.0
            figures = float(mismatch[worst] / size), float(self.allowed[site][worst] / size)
            stages.append(Stage(names[0], names[1], site.kind, *figures))
        return tuple(stages)

    def sensitivity(self) -> float:
        """The relative change that would show in the median unit of the least sensitive site."""
        live = ((x, x.size > 0) for x in self.sites[1 - self.leader])
        medians = (
            np.median(self.allowed[x][rows] / x.size[rows]) for x, rows in live if rows.any()
        )
        # A change that rounds away was rounded away before the run.
        narrowed = (x.relative for own in self.storages for x in own.narrowed.values())
        return float(max([self.floor, *medians, *narrowed]))
