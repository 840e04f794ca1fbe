"""Which tensor of one checkpoint stands for which tensor of another."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from netident.arrays import DEFAULT_SEED, Floats
from netident.formats import Checkpoint
from netident.formats.checkpoint.layers import natural_order

ShapesByName: TypeAlias = Mapping[str, tuple[int, ...]]

_COMPILED = "_orig_mod."
"""What `torch.compile` adds to the names in each module that it wraps."""
_LEAST_SWAPPED = 3
"""Tensors that must agree before one prefix is taken for another. Two unrelated layers that are
both called `dense` have a weight and a bias in common."""
_SAMPLED = 128
"""Entries by which a tensor looks for its partner. Pairs are then compared in full."""
_ALIKE = 0.5
"""Distance, over the spread of the entries. Unrelated tensors lie at about 1.4."""


class TensorPair(NamedTuple):
    a: str
    b: str
    by: Literal["name", "prefix", "values"]
    transposed: bool = False


def pair_tensors(a: Checkpoint, b: Checkpoint) -> list[TensorPair]:
    """By name, then by name apart from a prefix, and what is left by its values."""
    pairs = [TensorPair(name, name, "name") for name in a if name in b]
    while found := _by_prefix(*_unpaired(a, b, pairs)):
        pairs += found
    pairs += _by_values(a, b, *_unpaired(a, b, pairs))
    return sorted(pairs, key=lambda pair: natural_order(pair.a))


def added_prefix(pairs: Sequence[TensorPair]) -> str | None:
    """The prefix that all names on one side have in addition, as under a wrapping module."""
    names = [(_plain(pair.a), _plain(pair.b)) for pair in pairs]
    for side in (names, [(b, a) for a, b in names]):
        prefix = side[0][0].removesuffix(side[0][1]) if side else ""
        if prefix[-1:] in ("", ".") and all(long == prefix + short for long, short in side):
            return prefix
    return None


def _plain(name: str) -> str:
    return name.replace(_COMPILED, "")


def _unpaired(
    a: Checkpoint, b: Checkpoint, pairs: Sequence[TensorPair]
) -> tuple[ShapesByName, ShapesByName]:
    def rest(tensors: Checkpoint, taken: set[str]) -> ShapesByName:
        return {x: tensors.shapes[x] for x in sorted(set(tensors) - taken, key=natural_order)}

    return rest(a, {pair.a for pair in pairs}), rest(b, {pair.b for pair in pairs})


def _endings(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Under each ending, the names that have it, by what comes before it."""
    endings: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        plain = _plain(name)
        for start in (0, *(k + 1 for k, letter in enumerate(plain) if letter == ".")):
            endings[plain[start:]][plain[:start]] = name
    return endings


def _by_prefix(a: ShapesByName, b: ShapesByName) -> list[TensorPair]:
    """The pairs that the most common change of prefix gives."""
    ours, theirs = _endings(a), _endings(b)
    shared = [(ours[ending], theirs[ending]) for ending in ours if ending in theirs]
    votes = Counter(
        (x, y)
        for first, second in shared
        if len(first) == len(second) == 1 or "" in first or "" in second
        for x in first
        for y in second
        if (not x or not y or len(first) == len(second) == 1) and a[first[x]] == b[second[y]]
    )
    for (x, y), count in votes.most_common():
        if not x or not y or count >= _LEAST_SWAPPED:
            return [TensorPair(p[x], q[y], "prefix") for p, q in shared if x in p and y in q]
    return []


def _by_values(
    a: Checkpoint, b: Checkpoint, ours: ShapesByName, theirs: ShapesByName
) -> Iterator[TensorPair]:
    wanted = set(ours.values())
    candidates = defaultdict(list)
    for name, shape in theirs.items():
        for transposed in (False, True)[: 1 + (len(shape) == 2)]:
            if (seen := shape[::-1] if transposed else shape) in wanted and 0 not in shape:
                candidates[seen].append((name, transposed))
    taken = set()
    for shape, options in candidates.items():
        samples = np.array([_sample(b, *option) for option in options])
        for name in (name for name in ours if ours[name] == shape):
            own = _sample(a, name, False)
            with np.errstate(all="ignore"):
                distances = np.linalg.norm(samples - own, axis=1)
                limit = _ALIKE * np.linalg.norm(own - own.mean())
            close = np.flatnonzero(distances <= limit)
            for index in close[np.argsort(distances[close], kind="stable")]:
                partner, transposed = options[index]
                if partner not in taken:
                    taken.add(partner)
                    yield TensorPair(name, partner, "values", transposed)
                    break


def _sample(tensors: Checkpoint, name: str, transposed: bool) -> Floats:
    """Entries from places that depend only on the shape."""
    array = tensors.whole(name).T if transposed else tensors.whole(name)
    places = np.random.default_rng(DEFAULT_SEED).integers(array.size, size=_SAMPLED)
    return np.real(array.flat[places]).astype(np.float64)
