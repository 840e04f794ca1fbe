"""Comparing two large checkpoints: feed-forward blocks as functions, the rest as tensors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from netident.activations import ActivationLike
from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.checkpoints.outcome import Outcome
from netident.comparison import Verdict, compare
from netident.comparison.deciding import DEFAULT_TIMEOUT
from netident.comparison.verdict import HasVerdict
from netident.errors import InputError
from netident.files import PathLike
from netident.formats import Block, list_blocks, load, open_tensors
from netident.formats.checkpoint.blocks import natural_order
from netident.formats.checkpoint.tensors import read_json
from netident.formats.failures import listed
from netident.parallel import Progress, silent, spread

_TENSORS_PER_JOB = 32
_BOOKKEEPING = {"_name_or_path", "transformers_version", "torch_dtype", "dtype"}
_IDENTICAL = Outcome(
    verdict=Verdict.EQUIVALENT, message="EQUIVALENT: identical tensors.", exact=True, bound=0.0
)


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckpointComparison(HasVerdict):
    """Two checkpoints, part by part. Tensors outside the blocks are listed by name.

    Attributes:
        blocks: By name. A witness or bound concerns the block's own inputs and outputs.
        identical: Tensors with the same shape and values in both, whatever their types.
        settings: Keys on which the `config.json` files beside the checkpoints disagree.
    """

    blocks: Mapping[str, Outcome]
    identical: tuple[str, ...]
    changed: tuple[str, ...]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    settings: tuple[str, ...]

    @property
    def verdict(self) -> Verdict:
        """EQUIVALENT when every part is; DIFFERENT when a block is; else UNDECIDED."""
        verdicts = {outcome.verdict for outcome in self.blocks.values()}
        if Verdict.DIFFERENT in verdicts:
            return Verdict.DIFFERENT
        uncovered = self.changed or self.only_in_a or self.only_in_b or self.settings
        return (
            Verdict.UNDECIDED if uncovered or Verdict.UNDECIDED in verdicts else Verdict.EQUIVALENT
        )

    @property
    def exact(self) -> bool:
        return self.verdict is Verdict.EQUIVALENT and all(x.exact for x in self.blocks.values())

    @property
    def message(self) -> str:
        counts = Counter(outcome.verdict for outcome in self.blocks.values())
        if self.verdict is Verdict.DIFFERENT:
            return (
                f"DIFFERENT in {counts[Verdict.DIFFERENT]} of {len(self.blocks)} feed-forward "
                "blocks. Each witness is an input of its block, not of the whole model."
            )
        if self.verdict is Verdict.UNDECIDED:
            return (
                f"UNDECIDED for the whole model: {counts[Verdict.EQUIVALENT]} of "
                f"{len(self.blocks)} feed-forward blocks are equivalent, which does not cover it."
            )
        return (
            f"EQUIVALENT as whole models when run by the same code, "
            f"{'exactly' if self.exact else 'up to rounding'}: all {len(self.blocks)} feed-forward "
            "blocks are equivalent, and all other tensors are identical."
        )

    def __str__(self) -> str:
        lines = [self.message, *(f"{name}: {outcome}" for name, outcome in self.blocks.items())]
        lines.append(f"Other tensors that are identical: {len(self.identical)}")
        for label, names in (
            ("Other tensors that are not identical", self.changed),
            ("Tensors only in A", self.only_in_a),
            ("Tensors only in B", self.only_in_b),
            ("Settings that differ in config.json", self.settings),
        ):
            if names:
                lines.append(f"{label}: {len(names)} ({listed([*names])})")
        return "\n".join(lines)


def compare_checkpoints(
    a: PathLike,
    b: PathLike,
    *,
    activation: ActivationLike | None = None,
    exact: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    rng: Seed = DEFAULT_SEED,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> CheckpointComparison:
    """Compare the feed-forward blocks of two checkpoints, reading one pair at a time.

    Args:
        activation: Of the blocks. By default, what a `config.json` beside either file says.
        timeout: For each block.
        executor: Its workers must be able to read both files under the same paths.
    """
    paths = Path(a).absolute(), Path(b).absolute()
    theirs = {block.name: block for block in list_blocks(b)}
    pairs = [(x, theirs[x.name]) for x in list_blocks(a) if _are_comparable(x, theirs.get(x.name))]
    with open_tensors(a) as first, open_tensors(b) as second:
        rest = [
            set(tensors).difference(*(pair[side].tensors for pair in pairs))
            for side, tensors in enumerate((first, second))
        ]
        settings = _differing_settings(first.path, second.path)
        if not first or not second:
            raise InputError(f"{b if first else a} holds no tensors.")

    seed = int(generator(rng).integers(2**63))
    job = partial(_compare_block, paths, activation, exact=exact, timeout=timeout, rng=seed)
    blocks = {}
    for (block, _), outcome in zip(pairs, spread(job, pairs, executor), strict=True):
        blocks[block.name] = outcome
        progress(f"Block {len(blocks)} of {len(pairs)}, {block.name}: {outcome.verdict}")

    shared = _in_order(rest[0] & rest[1])
    batches = [shared[k : k + _TENSORS_PER_JOB] for k in range(0, len(shared), _TENSORS_PER_JOB)]
    changed = {
        name for names in spread(partial(_changed, paths), batches, executor) for name in names
    }
    return CheckpointComparison(
        blocks=blocks,
        identical=_in_order(set(shared) - changed),
        changed=_in_order(changed),
        only_in_a=_in_order(rest[0] - rest[1]),
        only_in_b=_in_order(rest[1] - rest[0]),
        settings=settings,
    )


def _in_order(names: set[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=natural_order))


def _are_comparable(ours: Block, theirs: Block | None) -> bool:
    if theirs is None or ours.refusal or theirs.refusal:
        return False
    sizes, other = ours.layout.split("-"), theirs.layout.split("-")
    return (sizes[0], sizes[-1]) == (other[0], other[-1])


def _compare_block(
    paths: tuple[Path, Path],
    activation: ActivationLike | None,
    pair: tuple[Block, Block],
    **options: Any,
) -> Outcome:
    ours, theirs = pair
    activations = [activation or x.activation or y.activation for x, y in (pair, pair[::-1])]
    is_alike = ours.layers == theirs.layers and activations[0] == activations[1]
    if is_alike and not _changed(paths, ours.tensors):
        return _IDENTICAL
    a, b = (
        load(path, activation=own, layers=ours.name)
        for path, own in zip(paths, activations, strict=True)
    )
    return Outcome.of(compare(a, b, **options))


def _changed(paths: tuple[Path, Path], names: Sequence[str]) -> list[str]:
    with open_tensors(paths[0]) as first, open_tensors(paths[1]) as second:
        return [
            name
            for name in names
            if first.shapes[name] != second.shapes[name] or not _same(first[name], second[name])
        ]


def _same(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.dtype == theirs.dtype:
        return ours.tobytes() == theirs.tobytes()
    with np.errstate(all="ignore"):
        return all(
            x.astype(y.dtype).tobytes() == y.tobytes() for x, y in ((ours, theirs), (theirs, ours))
        )


def _differing_settings(a: Path, b: Path) -> tuple[str, ...]:
    paths = [path.with_name("config.json") for path in (a, b)]
    if not all(path.is_file() for path in paths) or paths[0].read_bytes() == paths[1].read_bytes():
        return ()
    try:
        ours, theirs = map(read_json, paths)
        keys = (ours.keys() | theirs.keys()) - _BOOKKEEPING
        return tuple(sorted(key for key in keys if ours.get(key) != theirs.get(key)))
    except (ValueError, RecursionError, AttributeError):
        return ("all, since one is not a JSON object",)
