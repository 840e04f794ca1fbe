"""Sorting many model files into groups that compute the same function.

A few outputs, each with the most that rounding could move it, tell most files apart. Only files
that they leave together are compared, each with the first file of a group, and every witness found
joins the inputs that tell files apart.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netident import formats
from netident.arrays import DEFAULT_SEED, Bools, Floats, Ints, Seed, generator
from netident.comparison import Verdict, compare
from netident.comparison.checker.sensitivity import RoundingEffect
from netident.comparison.dense.deciding import DEFAULT_TIMEOUT
from netident.comparison.verdict import HasVerdict
from netident.errors import InputError, MismatchError
from netident.files import PathLike
from netident.network import Network
from netident.network.intervals import forward_error
from netident.parallel import Progress, silent, spread
from netident.routing.routes import ModelPair
from netident.routing.sides import ReadNetwork, Side
from netident.routing.summary import ComparisonSummary
from netident.scope import Scope, merged, qualified

_PROBES = 16
"""Inputs and outputs in a fingerprint, which only chooses the pairs that are compared."""
_PROOF_ROOM = 16
"""A proof lets a weight move at most this many times as far as storing it does."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouping(HasVerdict):
    """Files by function.

    Attributes:
        groups: Each file is shown equivalent to the first of its group.
        undecided: Pairs of first files that were shown neither equivalent nor different.
            Every other pair of groups has files that differ in size, or beyond rounding.
        comparisons: How many pairs were compared.
        scope: What reading the files left out or assumed.
    """

    groups: tuple[tuple[Path, ...], ...]
    undecided: tuple[tuple[Path, Path], ...]
    comparisons: int
    scope: tuple[Scope, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """On whether all the files are one function."""
        if len(self.groups) == 1:
            return Verdict.EQUIVALENT
        pairs = len(self.groups) * (len(self.groups) - 1) // 2
        return Verdict.DIFFERENT if len(self.undecided) < pairs else Verdict.UNDECIDED

    def __str__(self) -> str:
        files = sum(map(len, self.groups))
        counts = f"Files: {files}. Groups: {len(self.groups)}. Pairs compared: {self.comparisons}."
        lines = [f"{self.verdict.name}. {counts}"]
        for number, group in enumerate(self.groups, 1):
            lines += [f"Group {number}:", *(f"  {path}" for path in group)]
        lines += [f"UNDECIDED: {a} and {b} may be the same function." for a, b in self.undecided]
        return qualified("\n".join(lines), self.scope)


class _Fingerprint(NamedTuple):
    """Each tensor's precision; and output values, how far rounding moves them, and their error."""

    shape: tuple[int, int]
    units: tuple[float, ...]
    readings: Floats
    scope: tuple[Scope, ...]


def group_files(
    paths: Iterable[PathLike | Side],
    *,
    example: Any = None,
    read: ReadNetwork = formats.load,
    exact: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    rng: Seed = DEFAULT_SEED,
    device: str | None = None,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> Grouping:
    """Group model files by the function that they compute, without comparing every pair.

    Args:
        example: As for `compare`.
        read: Loads one file, as in `functools.partial(netident.load, activation="relu")`.
            With a reader of your own, every file must be a dense network.
        timeout: For each pair that is compared.
        executor: Its workers must be able to read the files under the same paths.
    """
    sides = [Side.of(path, read, str(path)) for path in paths]
    given = [Path(side.name) for side in sides]
    if not given:
        raise InputError("There are no files to group.")
    files = [path.absolute() for path in given]
    seed = int(generator(rng).integers(2**63))
    options: dict[str, Any] = {"exact": exact, "timeout": timeout, "rng": seed}
    in_pairs = partial(_group_in_pairs, sides, example, progress, device=device, **options)
    if any(side.path is None for side in sides):
        return in_pairs()
    try:
        sorter = _Sorter(files, read, executor, progress, **options)
    except InputError:
        if read is not formats.load or len(sides) == 1:
            raise
        return in_pairs()  # Some are more than dense networks, or else this raises the same.
    sorter.run()
    return Grouping(
        groups=tuple(tuple(given[k] for k in group) for _, group in sorted(sorter.groups.items())),
        undecided=tuple((given[a], given[b]) for a, b in sorter.undecided if b in sorter.groups),
        comparisons=len(sorter.tried),
        scope=merged(*(fingerprint.scope for fingerprint in sorter.fingerprints)),
    )


def _group_in_pairs(
    sides: Sequence[Side], example: Any, progress: Progress, **options: Any
) -> Grouping:
    """Whole models. Each joins a group only if it is equivalent to all members, since a 16-bit
    one can be equivalent to two that differ.
    """
    groups: list[list[Side]] = []
    undecided, scopes, count = [], [], 0

    def verdict_on(first: Side, second: Side) -> Verdict:
        nonlocal count
        count += 1
        try:
            result = ModelPair((first, second), example).compare(**options)
        except MismatchError:
            return Verdict.DIFFERENT
        progress(f"{second.name}, {first.name}: {result.verdict}")
        scopes.append(getattr(result, "scope", ()))
        return result.verdict

    # In a fixed order, so that the order given cannot change the groups.
    for side in sorted(sides, key=lambda each: (len(each.name), each.name)):
        doubts = []
        for group in groups:
            verdicts = (verdict_on(member, side) for member in group)
            verdict = next((x for x in verdicts if x is not Verdict.EQUIVALENT), None)
            if verdict is None:
                group.append(side)
                break
            if verdict is Verdict.UNDECIDED:
                doubts.append((Path(group[0].name), Path(side.name)))
        else:
            groups.append([side])
            undecided += doubts
    places = {id(side): place for place, side in enumerate(sides)}
    groups = [sorted(group, key=lambda each: places[id(each)]) for group in groups]
    groups.sort(key=lambda group: places[id(group[0])])
    return Grouping(
        groups=tuple(tuple(Path(side.name) for side in group) for group in groups),
        undecided=tuple(undecided),
        comparisons=count,
        scope=merged(*scopes),
    )


class _Sorter:
    """Works in rounds, whose comparisons are independent of one another."""

    def __init__(
        self,
        files: Sequence[Path],
        read: ReadNetwork,
        executor: Executor | None,
        progress: Progress,
        **options: Any,
    ) -> None:
        self.files, self.read, self.options = files, read, options
        self.executor, self.progress = executor, progress
        self.groups: dict[int, list[int]] = {}
        self.references: dict[int, list[int]] = {}
        self.tried: set[tuple[int, int]] = set()
        self.undecided: list[tuple[int, int]] = []
        self.fingerprints = list(
            spread(partial(_first_look, read, options["rng"]), files, executor)
        )

    def run(self) -> None:
        def rank(index: int) -> tuple[float, float, int, str]:
            units, name = self.fingerprints[index].units, str(self.files[index])
            return max(units), sum(units), len(name), name

        # Rounding makes equivalence intransitive, so the finest files lead, in a fixed order.
        by_shape = defaultdict(list)
        for index in sorted(range(len(self.files)), key=rank):
            by_shape[self.fingerprints[index].shape].append(index)
        for waiting in by_shape.values():
            leaders: list[int] = []
            while pairs := self._pair_up(waiting, leaders):
                waiting = self._settle(pairs, leaders)

    def _pair_up(self, waiting: Sequence[int], leaders: list[int]) -> list[tuple[int, int]]:
        """Each file with a leader that it may equal. A file that can equal none becomes one."""
        pairs = []
        readings = np.stack([self.fingerprints[k].readings for k in (*leaders, *waiting)])
        for index in waiting:
            count, own = len(leaders), self.fingerprints[index]
            alike = np.flatnonzero(~_are_apart(readings[:count], own))
            leader = next(
                (leaders[k] for k in alike if (leaders[k], index) not in self.tried), None
            )
            if leader is None:
                readings[count], self.groups[index] = own.readings, [index]
                self.references[index] = [index]
                leaders.append(index)
            else:
                pairs.append((leader, index))
        return pairs

    def _settle(self, pairs: Sequence[tuple[int, int]], leaders: Sequence[int]) -> list[int]:
        """Compare the pairs, and return the files that are still without a group."""
        compare_files: Callable[[tuple[Path, Path]], ComparisonSummary] = partial(
            _compare, self.read, **self.options
        )
        jobs = [(self.files[leader], self.files[index]) for leader, index in pairs]
        waiting, witnesses = [], {}
        for (leader, index), outcome in zip(
            pairs, spread(compare_files, jobs, self.executor), strict=True
        ):
            self.tried.add((leader, index))
            references = self.references[leader]
            for other in references[1:]:
                if outcome.verdict is Verdict.EQUIVALENT:
                    self.tried.add((other, index))
                    outcome = compare_files((self.files[other], self.files[index]))
            self.progress(f"{self.files[index].name}, {self.files[leader].name}: {outcome.verdict}")
            if outcome.verdict is Verdict.EQUIVALENT:
                self.groups[leader].append(index)
                if _needs_own_test(
                    self.fingerprints[index], [self.fingerprints[k] for k in references]
                ):
                    references.append(index)
                continue
            waiting.append(index)
            if outcome.witness is None:
                self.undecided.append((leader, index))
            else:
                witnesses[outcome.output, outcome.witness.tobytes()] = outcome.witness
        if witnesses:
            points, outputs = np.array([*witnesses.values()]), np.array([k for k, _ in witnesses])
            self._look_again([*leaders, *waiting], points, outputs)
        return waiting

    def _look_again(self, indices: Sequence[int], points: Floats, outputs: Ints) -> None:
        job, files = partial(_look, self.read, points, outputs), [self.files[k] for k in indices]
        for index, more in zip(indices, spread(job, files, self.executor), strict=True):
            readings = np.hstack([self.fingerprints[index].readings, more.readings])
            self.fingerprints[index] = more._replace(readings=readings)


def _are_apart(readings: Floats, own: _Fingerprint) -> Bools:
    with np.errstate(all="ignore"):
        gaps, sums = np.abs(readings[:, 0] - own.readings[0]), readings + own.readings
        return (gaps > sums[:, 1] + sums[:, 2]).any(axis=1)


def _needs_own_test(member: _Fingerprint, references: Sequence[_Fingerprint]) -> bool:
    """Whether a member may tell files apart that the coarse tensors of its group's first cannot."""
    is_finer = min(member.units) < max(references[0].units)
    return is_finer and all(member.units != other.units for other in references)


def _first_look(read: ReadNetwork, seed: int, path: Path) -> _Fingerprint:
    network = read(path)
    points = np.random.default_rng(seed).normal(size=(_PROBES, network.n_inputs))
    points *= np.geomspace(0.1, 10, _PROBES)[:, None]
    outputs = np.linspace(0, network.n_outputs - 1, _PROBES).round().astype(np.intp)
    return _fingerprint(network, points, outputs)


def _look(read: ReadNetwork, points: Floats, outputs: Ints, path: Path) -> _Fingerprint:
    return _fingerprint(read(path), points, outputs)


def _fingerprint(network: Network, points: Floats, outputs: Ints) -> _Fingerprint:
    network.require_unquantised("group")
    chosen = np.arange(len(points)), outputs
    with np.errstate(all="ignore"):
        moves = _PROOF_ROOM * RoundingEffect(network).at(points, outputs)
        readings = np.stack(
            [network(points)[chosen], moves, forward_error(network, points)[chosen]]
        )
    precisions = (own.precision for layer in network.roundings for own in layer.values())
    units = tuple(each.relative + each.absolute for each in precisions)
    return _Fingerprint((network.n_inputs, network.n_outputs), units, readings, network.scope)


def _compare(read: ReadNetwork, paths: tuple[Path, Path], **options: Any) -> ComparisonSummary:
    return ComparisonSummary.of(compare(read(paths[0]), read(paths[1]), **options))
