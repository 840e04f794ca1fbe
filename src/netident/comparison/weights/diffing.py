"""Comparing weights that come without a graph, tensor by tensor.

Names do not show how a model is wired, and other weights can give the same function. So equal
tensors and settings give EQUIVALENT, and nothing gives DIFFERENT.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from netident.comparison import Verdict
from netident.comparison.verdict import HasVerdict
from netident.comparison.weights.changes import Change, measure
from netident.comparison.weights.pairing import TensorPair, added_prefix, pair_tensors
from netident.comparison.weights.settings import differing_files, differing_settings
from netident.display import count, listed
from netident.errors import InputError
from netident.files import PathLike
from netident.formats import Checkpoint, open_tensors
from netident.formats.checkpoint.layers import natural_order
from netident.parallel import Progress, silent, spread

Opener: TypeAlias = Callable[[], AbstractContextManager[Checkpoint]]

_JOBS = 32
"""Each job opens both checkpoints anew."""
_SHOWN = 12
_FAITHFUL = ("equal", "cast")
_SUPPLY_THE_MODULE = (
    "To compare them as functions, load each into its torch module and pass the modules, on the "
    "command line as file.py:name. An ONNX export or a Hugging Face folder will do too."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckpointComparison(HasVerdict):
    """Two sets of weights, tensor by tensor. Tensors go by their names in A.

    Attributes:
        identical: Tensors whose partner has the same shape and values, whatever its type.
        changes: All other pairs, the largest change first.
        renamed: The names in B, where they are not those in A.
        prefix: What all names of one side have in addition. None if the names differ otherwise.
        settings: The keys in `config.json` or in the files, and the files of code or adapters in
            their folders, on which the two disagree.
        notes: Why there is no graph, if one might be expected.
        unread: Paired tensors that there was no time to compare.
    """

    identical: tuple[str, ...]
    changes: tuple[Change, ...]
    renamed: dict[str, str]
    prefix: str | None
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    settings: tuple[str, ...]
    notes: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()

    @property
    def changed(self) -> tuple[str, ...]:
        return tuple(change.a for change in self.changes)

    @property
    def exact(self) -> bool:
        differences = self.changes, self.only_in_a, self.only_in_b, self.settings, self.unread
        return self.prefix is not None and not any(differences)

    @property
    def verdict(self) -> Verdict:
        """EQUIVALENT if all tensors and settings are equal, and otherwise UNDECIDED."""
        return Verdict.EQUIVALENT if self.exact else Verdict.UNDECIDED

    @property
    def message(self) -> str:
        if self.exact:
            wrapped = f", apart from the prefix '{listed([self.prefix])}'." if self.prefix else "."
            return (
                "EQUIVALENT when run by the same code, exactly: all tensors and settings are "
                f"equal{wrapped}"
            )
        if self.unread:
            left = count(len(self.unread), "tensor")
            return f"UNDECIDED: time ran out with {left} left. Raise --timeout."
        if self.only_in_a or self.only_in_b or any(x.kind not in _FAITHFUL for x in self.changes):
            finding = "their tensors differ"
        elif self.changes:
            finding = f"their tensors are only {' or '.join(sorted({*map(_how, self.changes)}))}"
        else:
            finding = f"only their {'names' if self.prefix is None else 'settings'} differ"
        return f"UNDECIDED: {finding}, and weights alone do not show how a model is wired."

    def as_dict(self) -> dict[str, Any]:
        derived = ("verdict", "message", "exact", "changed")
        return {**{name: getattr(self, name) for name in derived}, **asdict(self)}

    def __str__(self) -> str:
        if self.exact:
            return self.message
        casts = [change for change in self.changes if change.kind == "cast"]
        turned = [change.a for change in self.changes if change.kind == "equal"]
        others = [change for change in self.changes if change.kind not in _FAITHFUL]
        lines = [
            self.message,
            f"Tensors paired: {len(self.identical)} identical, {len(casts)} cast, "
            f"{len(turned)} transposed, {len(others)} changed.",
        ]
        renamed = [f"{a} -> {b}" for a, b in self.renamed.items()]
        if self.prefix:  # One line says it for all of them.
            side = "AB"[next(len(b) > len(a) for a, b in self.renamed.items())]
            lines.append(f"In {side}, their names have the prefix '{listed([self.prefix])}'.")
            renamed, others = [], [replace(change, b=change.a) for change in others]
        if others:
            lines += ["Changes, as a share of each tensor's norm:", *map(str, others[:_SHOWN])]
        if len(others) > _SHOWN:
            lines.append(f"And {len(others) - _SHOWN} smaller ones; --json lists them all.")
        if casts:
            kinds = listed(sorted({" to ".join(change.dtypes) for change in casts}))
            lines.append(f"Casts: {kinds}, by at most {casts[0].relative:.2g} of a tensor's norm.")
        for label, names, limit in (
            ("Transposed", turned, 3),
            ("Renamed", renamed, 3),
            ("Only in A", self.only_in_a, 8),
            ("Only in B", self.only_in_b, 8),
            ("Settings that differ", self.settings, 8),
        ):
            if names:
                lines.append(f"{label}: {len(names)} ({listed(names, limit)})")
        return "\n".join([*lines, *self.notes, _SUPPLY_THE_MODULE])


def compare_checkpoints(
    a: PathLike,
    b: PathLike,
    *,
    timeout: float | None = None,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> CheckpointComparison:
    """Pair the tensors of two checkpoints, and measure each change. Neither model is run.

    Args:
        timeout: Seconds, after which the tensors that are left go into `unread`.
        executor: Its workers must be able to read both files under the same paths.
    """
    paths = Path(a).absolute(), Path(b).absolute()
    openers = partial(open_tensors, paths[0]), partial(open_tensors, paths[1])

    def settings(first: Checkpoint, second: Checkpoint) -> tuple[str, ...]:
        keys = differing_settings(first, second)
        if any(path.is_dir() for path in paths):
            return keys + differing_files(first, second)
        return keys

    return compare_tensors(openers, settings, timeout=timeout, executor=executor, progress=progress)


def compare_tensors(
    openers: tuple[Opener, Opener],
    settings: Callable[[Checkpoint, Checkpoint], tuple[str, ...]],
    *,
    timeout: float | None = None,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> CheckpointComparison:
    """`compare_checkpoints` for tensors from anywhere. `settings` names what else differs."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    with openers[0]() as first, openers[1]() as second:
        if not first or not second:
            raise InputError(f"{(second if first else first).path} holds no tensors.")
        pairs, differing = pair_tensors(first, second), settings(first, second)
        only_in_a = _in_order(set(first) - {pair.a for pair in pairs})
        only_in_b = _in_order(set(second) - {pair.b for pair in pairs})
    size = max(_JOBS, math.ceil(len(pairs) / _JOBS))
    jobs = [pairs[k : k + size] for k in range(0, len(pairs), size)]
    measured: list[Change] = []
    shown = time.monotonic()
    with closing(spread(partial(_measure, openers), jobs, executor)) as results:
        for some in results:
            measured += some
            if time.monotonic() >= deadline:
                break
            if time.monotonic() > shown + 1:
                shown = time.monotonic()
                progress(f"Compared {len(measured)} of {len(pairs)} tensors")
    changes = [x for x in measured if x.kind != "equal" or x.transposed]
    return CheckpointComparison(
        identical=tuple(x.a for x in measured if x.kind == "equal" and not x.transposed),
        changes=tuple(sorted(changes, key=lambda change: -change.relative)),
        renamed={pair.a: pair.b for pair in pairs if pair.a != pair.b},
        prefix=added_prefix(pairs),
        only_in_a=only_in_a,
        only_in_b=only_in_b,
        settings=differing,
        unread=tuple(pair.a for pair in pairs[len(measured) :]),
    )


def _measure(openers: tuple[Opener, Opener], pairs: Sequence[TensorPair]) -> list[Change]:
    with openers[0]() as first, openers[1]() as second:
        return [measure(pair, first.whole(pair.a), second.whole(pair.b)) for pair in pairs]


def _how(change: Change) -> str:
    return "cast" if change.kind == "cast" else "transposed"


def _in_order(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=natural_order))
