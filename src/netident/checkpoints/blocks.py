"""Comparing two large checkpoints: all tensors and settings, and feed-forward blocks as functions.

Names do not show how a model is wired. Equivalent blocks may sit in models that differ, because
other code reads their hidden values, and different blocks in models that agree, because the
layers around them undo the difference. So only the tensors and settings decide the verdict.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from netident.activations import ActivationLike
from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.checkpoints.outcome import Outcome
from netident.checkpoints.settings import differing_files, differing_settings
from netident.comparison import Verdict, compare
from netident.comparison.deciding import DEFAULT_TIMEOUT
from netident.comparison.verdict import HasVerdict
from netident.display import listed
from netident.errors import InputError
from netident.files import PathLike
from netident.formats import Block, list_blocks, load, open_tensors
from netident.formats.checkpoint.chain import is_more_than_a_chain, split_activations
from netident.formats.checkpoint.config import read_config
from netident.formats.checkpoint.layers import natural_order
from netident.formats.checkpoint.pruning import stored_names
from netident.formats.checkpoint.tensors import SUFFIXES
from netident.formats.failures import first_bytes, reading
from netident.parallel import Progress, silent, spread

_TENSORS_PER_JOB = 32
_IDENTICAL = Outcome(
    verdict=Verdict.EQUIVALENT, message="EQUIVALENT: identical tensors.", exact=True, bound=0.0
)
_NO_ACTIVATION = Outcome(
    verdict=Verdict.UNDECIDED,
    message="UNDECIDED: nothing says which activation this block has. Name it with --activation.",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckpointComparison(HasVerdict):
    """Two checkpoints, part by part. Tensors outside the blocks are listed by name.

    Attributes:
        blocks: By name. A witness or bound concerns the block's own inputs and outputs.
        identical: Tensors with the same shape and values in both, whatever their types.
        changed_in_blocks: The tensors of `blocks` that are not identical, or not in both.
        settings: The keys in `config.json` or in the files, and the files of code or adapters in
            their folders, on which the two disagree.
    """

    blocks: Mapping[str, Outcome]
    identical: tuple[str, ...]
    changed: tuple[str, ...]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    changed_in_blocks: tuple[str, ...]
    settings: tuple[str, ...]

    @property
    def verdict(self) -> Verdict:
        """EQUIVALENT if all tensors and settings are equal, and otherwise UNDECIDED."""
        differences = self.changed, self.changed_in_blocks, self.only_in_a, self.only_in_b
        return Verdict.UNDECIDED if any(differences) or self.settings else Verdict.EQUIVALENT

    @property
    def exact(self) -> bool:
        return self.verdict is Verdict.EQUIVALENT

    @property
    def message(self) -> str:
        if self.verdict is Verdict.EQUIVALENT:
            return (
                "EQUIVALENT when run by the same code, exactly: all tensors and settings are equal."
            )
        message = (
            "UNDECIDED for the whole models: their tensors or settings differ, and a checkpoint "
            "does not show how its tensors are wired."
        )
        if not self.blocks:
            return f"{message}\nTo compare dense layers as a function, name them with --layers."
        counts = Counter(outcome.verdict for outcome in self.blocks.values())
        tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
        return (
            f"{message}\nFeed-forward blocks, each as an assumed chain on inputs of its own: "
            f"{tally}."
        )

    def __str__(self) -> str:
        lines = [self.message, *(f"{listed([name])}: {x}" for name, x in self.blocks.items())]
        lines.append(f"Other tensors that are identical: {len(self.identical)}")
        for label, names in (
            ("Other tensors that are not identical", self.changed),
            ("Tensors only in A", self.only_in_a),
            ("Tensors only in B", self.only_in_b),
            ("Settings that differ", self.settings),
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
    """Compare the tensors of two checkpoints, and their feed-forward blocks one pair at a time.

    Args:
        activation: Of the blocks. By default, what a `config.json` beside each file says.
        timeout: For each block.
        executor: Its workers must be able to read both files under the same paths.
    """
    if isinstance(activation, str):
        split_activations(activation)  # A misspelt name is an error, and no undecided block.
    paths = Path(a).absolute(), Path(b).absolute()
    theirs = {block.name: block for block in list_blocks(b)}
    pairs = [(x, theirs[x.name]) for x in list_blocks(a) if _are_comparable(x, theirs.get(x.name))]
    with open_tensors(a) as first, open_tensors(b) as second:
        if not first or not second:
            raise InputError(f"{b if first else a} holds no tensors.")
        names = set(first), set(second)
        settings = differing_settings(first, second)
    if any(path.is_dir() for path in paths):
        settings += differing_files(first.path.parent, second.path.parent)

    shared = _in_order(names[0] & names[1])
    batches = [shared[k : k + _TENSORS_PER_JOB] for k in range(0, len(shared), _TENSORS_PER_JOB)]
    changed = {
        name for some in spread(partial(_changed, paths), batches, executor) for name in some
    }
    unequal = changed | (names[0] ^ names[1])
    owned = {pair[0].name: _stored_tensors(pair, names) for pair in pairs}
    blocks = dict.fromkeys(owned, _IDENTICAL)

    def is_identical(ours: Block, theirs: Block) -> bool:
        same_activation = ours.activation is not None and ours.activation == theirs.activation
        return not owned[ours.name] & unequal and bool(
            activation or same_activation or not settings
        )

    open_pairs = [pair for pair in pairs if not is_identical(*pair)]
    seed = int(generator(rng).integers(2**63))
    job = partial(_compare_block, paths, activation, exact=exact, timeout=timeout, rng=seed)
    outcomes = zip(open_pairs, spread(job, open_pairs, executor), strict=True)
    for count, ((block, _), outcome) in enumerate(outcomes, 1):
        blocks[block.name] = outcome
        progress(f"Block {count} of {len(open_pairs)}, {block.name}: {outcome.verdict}")

    inside = set().union(*owned.values())
    return CheckpointComparison(
        blocks=blocks,
        identical=_in_order(set(shared) - changed - inside),
        changed=_in_order(changed - inside),
        only_in_a=_in_order(names[0] - names[1] - inside),
        only_in_b=_in_order(names[1] - names[0] - inside),
        changed_in_blocks=_in_order(unequal & inside),
        settings=settings,
    )


def are_whole_checkpoints(a: Path, b: Path, *, activation: ActivationLike | None = None) -> bool:
    """Whether two files are for `compare_checkpoints`, and not each one network to `load`."""
    for path in (a, b):
        if not path.is_dir():
            with reading(path):
                first_bytes(path)
    if not all(path.is_dir() or path.suffix.lower() in SUFFIXES for path in (a, b)):
        return False
    with open_tensors(a) as first, open_tensors(b) as second:
        if first.description is not None or second.description is not None:
            return False
        if any(map(is_more_than_a_chain, (first, second))):
            return True
        # If nobody vouches for the chain, a setting that we do not know may change it.
        is_configured = activation is None and all(read_config(x.path) for x in (first, second))
        return is_configured and bool(differing_settings(first, second))


def _stored_tensors(pair: tuple[Block, Block], names: tuple[set[str], set[str]]) -> set[str]:
    return {
        stored
        for block, own in zip(pair, names, strict=True)
        for name in block.tensors
        for stored in stored_names(name, own)
    }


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
    activations = [activation or block.activation for block in pair]
    if not all(activations):
        return _NO_ACTIVATION
    try:
        a, b = (
            load(path, activation=own, layers=pair[0].name)
            for path, own in zip(paths, activations, strict=True)
        )
    except InputError as error:  # Quantised weights, say. Their tensors are compared all the same.
        return Outcome(verdict=Verdict.UNDECIDED, message=f"UNDECIDED: {error}")
    # The report says once, for all blocks, that they are parts.
    return Outcome.of(compare(replace(a, scope=()), replace(b, scope=()), **options))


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
