"""Running a program with free values for its units, and running it again to see what moves."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.comparison.whole import sites
from netident.comparison.whole.gates import is_bounded
from netident.comparison.whole.outline import Outline
from netident.comparison.whole.pool import FreshUnits, Limits, Pool, first_clones
from netident.comparison.whole.sites import Layout, UnitSymmetry
from netident.model import Interpreter, Node, Op, Tensors, Weight, kernels

Widen: TypeAlias = Callable[[Weight, np.ndarray], Floats]
Watch: TypeAlias = Callable[[int, Sequence[np.ndarray], np.ndarray], None]

_ALIKE = Limits(0.3, math.inf)
"""Units this close take each other's values, so that a run can go on past a difference."""
_STRANGER = 2.0**-8
"""A unit further than this from its partner gives way to a later one that fits, and then counts as
having no partner. Rounding to float32 never moves one so far."""
_ROUNDED_FAR = 64.0
"""Nor does a coarser type by more than this many of its own roundings."""
_CONSTANT = 2.0**-44
"""A unit whose argument varies by less than this share of itself is constant."""
_WHOLE = 2.0**-40
"""How closely arguments that are whole numbers must agree."""
_DENSE_RANK = 8
"""Mixtures of a table's rows. One would show any change; several keep a small one from luck."""
_LAYOUTS_TRIED, _SITES_WITHOUT_PARTNER = 24, 4
"""Limits on the search for another order of axes, which unrelated models would go through."""
_LARGEST_SKETCH = 1e150
"""Distances between sketches are sums of squares, which would overflow beyond this."""


class PartnerLink(NamedTuple):
    """These units of a site take the values of those of a group."""

    group: FreshUnits
    rows: Ints
    partners: Ints


@dataclass(eq=False)
class Site:
    """What one pass saw at a node. The arrays have an entry for each unit.

    Attributes:
        length: Entries in each unit's argument.
        scale: The multiple of its partner's argument that fits a unit's own best.
        mismatch: What that leaves.
        stir: For clones within one model, how far their values are moved apart.
        is_displaced: Whether it only resembles its partner, and a later unit has that one too.
        is_surplus: Whether it only resembles a partner that an earlier or a closer unit has.
    """

    node: int
    name: str
    kind: str
    layout: Layout
    symmetry: UnitSymmetry
    length: int
    sketch: Floats
    constant: Bools
    is_whole: bool = False
    links: list[PartnerLink] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.size = np.abs(self.sketch).max(axis=1)
        self.scale = np.ones(len(self.sketch))
        self.mismatch, self.stir = np.zeros((2, len(self.sketch)))
        self.is_displaced, self.is_surplus = np.zeros((2, len(self.sketch)), dtype=bool)


class Setup(NamedTuple):
    """One model's part in a trial.

    Attributes:
        spike: If not zero, each unit that can be huge takes this value at one place.
        may_be_blind: Whether a softmax may have rows with every entry masked. Runtimes fill
            those in different ways, so here they give zeros.
        is_continuous: Whether every input and free value is a random real number. Then what is
            the same in all draws depends on none of them.
        stirs: Whether clones are moved apart.
        opens: Whether bounded units take values beyond their range.
    """

    side: int
    outline: Outline
    inputs: Tensors
    ends: Sequence[int]
    widen: Widen
    multiply: kernels.Multiply
    tick: Callable[[float], None]
    spike: float = 0.0
    may_be_blind: bool = False
    is_continuous: bool = False
    stirs: bool = True
    opens: bool = False


class _FreeRun(Interpreter):
    def __init__(self, setup: Setup, seed: int, widen: Widen) -> None:
        super().__init__(setup.outline.program, setup.multiply)
        self.setup, self.seed, self._widen = setup, seed, widen
        self.watch: Watch | None = None
        self.was_blind = False
        self.outputs: dict[int, Floats] = {}

    def go(self) -> None:
        self.outputs = self.run(self.setup.inputs, self.setup.ends)

    def widen(self, weight: Weight, block: np.ndarray) -> Floats:
        return self._widen(weight, block)

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        node, outline = self.program.nodes[index], self.setup.outline
        if index in outline.free:
            self.setup.tick(index / len(self.program.nodes))
            wide = [self.wide(*pair) for pair in zip(node.operands, operands, strict=True)]
            if self.setup.may_be_blind and node.op is Op.SOFTMAX:
                sees = wide[0].max(axis=-1, keepdims=True) > -sites.MASKED
                self.was_blind |= not sees.all()
                value = self.unit(index, node, [np.where(sees, wide[0], 0)]) * sees
            else:
                value = self.unit(index, node, wide)
        else:
            value = super().evaluate(index, operands)
        if index in outline.token_rows:
            value = value + self._dense_rows(index, node, operands)
        if self.watch is not None:
            self.watch(index, operands, value)
        return value

    def unit(self, index: int, node: Node, operands: Sequence[Floats]) -> Floats:
        raise NotImplementedError

    def _dense_rows(self, index: int, node: Node, operands: Sequence[np.ndarray]) -> Floats:
        """A lookup is a product with a one-hot row. Adding a dense row covers the whole table."""
        low, high = self.setup.outline.token_rows[index]
        table = operands[0][0, low : high + 1]
        count, ids = len(table), self.wide(node.operands[1], operands[1])
        mixing = np.random.default_rng([self.seed, count]).normal(size=(_DENSE_RANK, count))
        mixed = np.zeros((_DENSE_RANK, math.prod(table.shape[1:])))
        for start in range(0, count, 512):
            block = self.wide(node.operands[0], table[start : start + 512])
            mixed += mixing[:, start : start + 512] @ block.reshape(len(block), -1)
        draws = kernels.aligned(np.arange(len(ids)), ids.ndim - 1)
        shares = mixing.T[kernels.row_numbers(ids - low + draws, count)]
        return (shares @ mixed).reshape(len(ids), *node.shape) / math.sqrt(_DENSE_RANK * count)

    def assemble(
        self, site: Site, node: Node, operands: Sequence[Floats], rows: Floats, scale: Floats
    ) -> Floats:
        """The site's values, as rows: its partners' where it has them, and else the true ones."""
        first = site.links[0] if site.links else None
        if first is not None and len(first.rows) == len(rows):
            values = first.group.values[first.partners]
        else:
            values = np.array(site.layout.rows(kernels.apply(node, operands)))
            for group, own, partners in site.links:
                values[own] = group.values[partners]
        values = sites.transported(values, scale, rows, site.symmetry)
        if (stirred := np.flatnonzero(site.stir)).size and node.kind == "float":
            rng = np.random.default_rng([self.seed, site.node])
            share = site.stir[stirred, None] * np.abs(values[stirred]).max(axis=1, keepdims=True)
            noise = rng.uniform(-0.5, 0.5, values[stirred].shape)
            is_softmax = node.op is Op.SOFTMAX and not node.detail
            if is_softmax and site.layout.positions[-1:] == (len(node.shape) - 1,):
                shares = noise.reshape(len(noise), -1, node.shape[-1])
                shares -= shares.mean(axis=2, keepdims=True)  # Each row still sums to one.
            values[stirred] += share * noise
        return values


def _levelled(node: Node, layout: Layout, key: Floats) -> tuple[Floats, Floats | None]:
    """The arguments as rows. A maximum commutes with a shift, so it is taken off and given too."""
    rows = layout.rows(key)
    if node.op is not Op.MAX or node.kind != "float":
        return rows, None
    level = rows.mean(axis=1, keepdims=True)
    return rows - level, level


def _same_in_all_draws(key: Floats, layout: Layout) -> Bools:
    """For each unit. A constant channel that has met zero padding differs by position."""
    gaps = np.abs(key[1:] - key[0]).max(axis=0, keepdims=True)
    return np.all(layout.rows(gaps <= _CONSTANT * np.abs(key[:1])), axis=1)


class Pass(_FreeRun):
    """Each unit takes the value of an earlier one with the same argument, or else a new one.

    Attributes:
        hits: The rows that each lookup read.
        outcomes: The values that each `any` and `all` of a mask took.
    """

    def __init__(
        self, setup: Setup, pool: Pool, clones: tuple[float, float], *, leads: bool
    ) -> None:
        """
        Args:
            clones: How closely two units of one model must agree to be taken as one, within
                a site and between sites. Successive norms can agree to 16 bits by chance.
        """
        super().__init__(setup, pool.seed, setup.widen)
        self.pool, self.clones, self.leads = pool, clones, leads
        self.sites: dict[int, Site] = {}
        self.hits: dict[int, Ints] = {}
        self.outcomes: dict[int, set[float]] = {}
        self.not_finite: str | None = None
        self._rng = np.random.default_rng([pool.seed, setup.side, 1])
        self._unmatched = 0
        self._strangers: dict[FreshUnits, list[tuple[Site, Ints, Ints]]] = defaultdict(list)
        self.watch = self._record

    def _record(self, index: int, operands: Sequence[np.ndarray], value: np.ndarray) -> None:
        if self.program.nodes[index].op is Op.LOOKUP:
            self.hits[index] = np.unique(kernels.row_numbers(operands[1], operands[0].shape[1]))
        elif index in self.setup.outline.must_flip:
            self.outcomes[index] = set(np.unique(value).tolist())

    def unit(self, index: int, node: Node, operands: Sequence[Floats]) -> Floats:
        key = sites.argument(node, operands)
        layout = sites.usual_layout(node, self.setup.outline.channels[index])
        site, rows, level = self._match(index, node, key, layout)
        if not (self.leads or self._is_matched(site) or self._unmatched >= _SITES_WITHOUT_PARTNER):
            lengths = {length for kind, length in self.pool.buckets if kind == site.kind}
            others = (
                other
                for other in sites.other_layouts(node)
                if key.size // math.prod(node.shape[k] for k in other.channels) in lengths
            )
            tries = (self._match(index, node, key, x) for x in islice(others, _LAYOUTS_TRIED))
            found = next((each for each in tries if self._is_matched(each[0])), None)
            self._unmatched += found is None
            site, rows, level = found or (site, rows, level)
        self._add_new(site, node, operands, level)
        self._settle(site)
        self.sites[index] = site
        values = self.assemble(site, node, operands, rows, site.scale)
        return site.layout.tensor(_raised(values, level, site), node.shape)

    @staticmethod
    def _is_matched(site: Site) -> bool:
        return 2 * sum(len(link.rows) for link in site.links) >= int((~site.constant).sum())

    def _match(
        self, index: int, node: Node, key: Floats, layout: Layout
    ) -> tuple[Site, Floats, Floats | None]:
        rows, level = _levelled(node, layout, key)
        sketch, operand = sites.sketch(rows, self.seed), self.program.nodes[node.operands[0]]
        if not np.isfinite(sketch).all() or np.abs(sketch).max() > _LARGEST_SKETCH:
            self.not_finite = self.not_finite or node.name
            sketch = np.clip(np.nan_to_num(sketch), -_LARGEST_SKETCH, _LARGEST_SKETCH)
        is_whole = operand.kind != "float" or (node.op is Op.UNIT and node.detail.name == "above")
        constant = np.zeros(len(rows), dtype=bool)
        if node.kind == "float" and not is_whole and rows.shape[1] > 1:
            sample = rows[:, :: max(1, rows.shape[1] // 16) | 1]
            limit = _CONSTANT * np.abs(rows[:, 0] if level is None else level[:, 0])
            constant = np.ptp(sample, axis=1) <= limit
            constant[constant] = np.ptp(rows[constant], axis=1) <= limit[constant]
            if self.setup.is_continuous and len(key) > 1 and node.op in (Op.UNIT, Op.MAX):
                constant |= _same_in_all_draws(key, layout)
        kind, symmetry = sites.kind_of(node, operand), sites.symmetry_of(node)
        site = Site(
            index, node.name, kind, layout, symmetry, rows.shape[1], sketch, constant, is_whole
        )
        live = np.flatnonzero(~constant)
        limits = self._clone_limits(site, 1) if self.leads or is_whole else _ALIKE
        found = self.pool.partners((kind, site.length), sketch[live], symmetry, limits)
        site.links = [PartnerLink(group, live[own], partners) for group, own, partners in found]
        return site, rows, level

    def _clone_limits(self, site: Site, which: int) -> Limits:
        share = _WHOLE if site.is_whole else self.clones[which]
        return Limits(share, 4 * share)

    def _add_new(
        self, site: Site, node: Node, operands: Sequence[Floats], level: Floats | None
    ) -> None:
        is_new = ~site.constant
        for link in site.links:
            is_new[link.rows] = False
        if not (new := np.flatnonzero(is_new)).size:
            return
        sketch = site.sketch[new]
        digest = self.pool.digest(sketch, site.length, site.symmetry)
        first = np.arange(len(new))
        if node.op is not Op.RANK:
            first = first_clones(sketch, digest, site.symmetry, self._clone_limits(site, 0))
        kept, partners = np.unique(first, return_inverse=True)
        width = self.setup.outline.gate_widths.get(site.node)
        values = sites.free_values(node, operands, site.layout, self._rng, width)
        if self.setup.opens and (width is not None or is_bounded(node)):
            values = values + sites.opening(node, operands, site.layout, self._rng) * (width or 1)
        if self.setup.spike and site.node in self.setup.outline.explosive:
            places = self._rng.integers(values.shape[1], size=len(values))
            values[np.arange(len(values)), places] = self.setup.spike
        values = values if level is None else values - level
        values = self.pool.keep(values if len(kept) == len(values) else values[new[kept]])
        group = FreshUnits(
            self.setup.side, site.node, new[kept], sketch[kept], digest[kept], values
        )
        self.pool.buckets[site.kind, site.length].add(group)
        site.links.append(PartnerLink(group, new, partners))

    def _settle(self, site: Site) -> None:
        for group, rows, partners in site.links:
            if group.side != self.setup.side:
                self.pool.buckets[site.kind, site.length].expected = group.number + 1
            found = sites.fit(site.sketch[rows], group.sketch[partners], site.symmetry)
            site.scale[rows], site.mismatch[rows] = found
            relative = site.mismatch[rows] / np.maximum(site.size[rows], np.finfo(float).tiny)
            worst = group.worst[self.setup.side]
            # Sharing one value would hide two huge units that all but cancel. Of two, moving the
            # one that fits worse is enough, and an unread stranger then leaves the other alone.
            order = np.argsort(relative, kind="stable")
            best = order[np.unique(partners[order], return_index=True)[1]]
            stir = np.maximum(relative, worst[partners])
            stir[best[worst[partners[best]] < 0]] = 0
            site.stir[rows] = stir * self.setup.stirs
            for earlier, own, theirs in self._strangers[group]:
                earlier.is_displaced[own[np.isin(theirs, partners)]] = True
            far = max(_STRANGER, _ROUNDED_FAR * self.clones[0])
            is_far = relative[best] > far
            self._strangers[group].append((site, rows[best[is_far]], partners[best[is_far]]))
            np.maximum.at(worst, partners[best[~is_far]], relative[best[~is_far]])
            site.is_surplus[rows] = (relative > far) & (worst[partners] >= 0)


def _raised(values: Floats, level: Floats | None, site: Site) -> Floats:
    return values if level is None else values + level * ~site.constant[:, None]


class Perturbation(NamedTuple):
    """How to move the values of a site's units. The arrays have an entry for each.

    Attributes:
        sizes: How far, as a share of the unit's own size.
        labels: Units with one label move together.
        once: A unit moves only if its own argument has moved by this much.
    """

    sizes: Floats
    labels: Ints
    once: Floats


class Rerun(_FreeRun):
    """A pass again with the same partners, but other weights or other values for some units.

    Attributes:
        moved: For each site, how far each unit's argument is from what it was.
    """

    def __init__(
        self, first: Pass, widen: Widen, perturbations: Mapping[int, Perturbation] | None = None
    ) -> None:
        super().__init__(first.setup, first.seed, widen)
        self.first, self.perturbations = first, perturbations or {}
        self.moved: dict[int, Floats] = {}
        self._unperturbed: dict[int, Floats] = {}

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        node = self.program.nodes[index]
        if not node.operands or (shares := self._unperturbed.get(node.operands[0])) is None:
            return super().evaluate(index, operands)
        if node.op is Op.MATMUL:
            return self._weighted_mean(node, shares, *operands)
        if node.op in (Op.RESHAPE, Op.BROADCAST) and node.shape[-1:] == shares.shape[-1:]:
            self._unperturbed[index] = kernels.apply(node, [shares])
        return super().evaluate(index, operands)

    def _weighted_mean(
        self, node: Node, shares: Floats, perturbed: Floats, rows: np.ndarray
    ) -> Floats:
        """A softmax's shares sum to one, so they matter only as far as the averaged rows differ.

        Taking the first row off keeps that exact, however hard the shares were perturbed.
        """
        rows = self.wide(node.operands[1], rows)
        shares = shares * perturbed.any(axis=-1, keepdims=True)  # Zero where it attends to nothing.
        change = kernels.apply(node, [perturbed - shares, rows - rows[..., :1, :]])
        return kernels.apply(node, [shares, rows]) + change

    def unit(self, index: int, node: Node, operands: Sequence[Floats]) -> Floats:
        site = self.first.sites[index]
        rows, level = _levelled(node, site.layout, sites.argument(node, operands))
        unsigned = site.symmetry._replace(reflection=None)
        sketch = sites.sketch(rows, self.seed)
        self.moved[index] = np.nan_to_num(np.abs(sketch - site.sketch).max(axis=1), nan=np.inf)
        scale = sites.fit(sketch, site.sketch, unsigned)[0]
        scale = np.where(site.constant, 1.0, scale * site.scale)
        values = self.assemble(site, node, operands, rows, scale)
        if index in self.perturbations:
            if node.op is Op.SOFTMAX and not node.detail:
                self._unperturbed[index] = site.layout.tensor(values.copy(), node.shape)
            self._perturb(site, node, values, self.perturbations[index])
        return site.layout.tensor(_raised(values, level, site), node.shape)

    def _perturb(self, site: Site, node: Node, values: Floats, perturbation: Perturbation) -> None:
        sizes = perturbation.sizes * (self.moved[site.node] >= perturbation.once)
        homogeneity, reflection = site.symmetry
        rng = np.random.default_rng([self.seed, site.node])
        for group, own, theirs in site.links:
            rows, partners = own[sizes[own] > 0], theirs[sizes[own] > 0]
            noise = rng.random((len(rows), values.shape[1]))
            for k in np.flatnonzero(perturbation.labels[rows] >= 0):
                noise[k] = np.random.default_rng([self.seed, perturbation.labels[rows[k]]]).random(
                    noise.shape[1]
                )
            if node.kind != "float":
                other = 1 - values[rows] if node.kind == "bool" else values[rows] + 1
                is_moved = noise <= np.median(noise, axis=1, keepdims=True)
                values[rows] = np.where(is_moved, other, values[rows])
                continue
            size = np.abs(group.values[partners]).max(axis=1) * np.abs(site.scale[rows]) ** (
                homogeneity or 0
            )
            size *= np.where(site.scale[rows] < 0, reflection.sign if reflection else 1, 1)
            values[rows] += (sizes[rows] * size)[:, None] * noise
