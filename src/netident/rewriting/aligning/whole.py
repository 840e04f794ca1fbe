"""Aligning two whole models on B's coupled axes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from netident.alignment.whole.activations import match_activations
from netident.alignment.whole.matching import Matching
from netident.alignment.whole.pairing import pair_weights
from netident.alignment.whole.search import finished_as_a_copy, match_as_a_copy, search
from netident.arrays import Floats
from netident.comparison import Verdict
from netident.comparison.data.running import Runner
from netident.comparison.whole import WholeComparison
from netident.display import listed
from netident.formats.data import count_rows, take_rows
from netident.lineage import Lineage, Relation
from netident.model import Op, Program, Tensors, Weight
from netident.model.coupling import Group, TensorBlock
from netident.model.narrow import real_type
from netident.rewriting.aligning.options import AlignOptions
from netident.rewriting.aligning.result import (
    AlignedGroup,
    ModelAlignment,
    WholeAlignment,
    unproved,
)
from netident.rewriting.editable import Editable, Rewritten

_COMPUTED_AT_ONCE = 1 << 26
"""Entries of all the tensors of a pass over data. About a tenth of them is held, in float64."""
_MOST_ROWS = 256
"""Of a batch. More are no faster, and the last batch is filled up to this size."""
_MOST_CHANNELS = 1 << 15
"""Every pair of them is scored, which takes 4 GB in float32."""
_LISTED_NOTES = 4


def align_whole(
    a: Editable, b: Editable, trace: Callable[[], Lineage], options: AlignOptions
) -> ModelAlignment:
    options.progress("Finding the axes that move together")
    partners = pair_weights(*([x for x in y.program.weights if x in y.saved] for y in (a, b)))
    if not partners:
        return ModelAlignment(
            _trace=trace,
            obstacle="Too few of its tensors have one of the same shape in A, by name or in order. "
            "Both need the same architecture and format, and the same quantisation if any.",
        )
    # A fine-tuned model may have a few more tokens, and then the lineage shows it.
    sizes = [_vocabulary(x.program) for x in (a, b)]
    if all(sizes) and sizes[0] != sizes[1] and trace().relation is not Relation.RELATED:
        obstacle = (
            f"A has {sizes[0]:,} tokens and B has {sizes[1]:,}, and nothing shows that their "
            "tokens correspond."
        )
        return ModelAlignment(_trace=trace, obstacle=obstacle)
    program, batches = (b.program, None) if options.data is None else _on_data(b, options)
    coupling = b.coupling if batches is None else b.coupling_of(program)
    if wide := [x.name for x in coupling.groups if x.count > _MOST_CHANNELS]:
        obstacle = f"Over {_MOST_CHANNELS:,} channels move together in {listed(wide, 3)}."
        return ModelAlignment(_trace=trace, obstacle=obstacle)
    matching = Matching(coupling, partners, options.moves)
    with np.errstate(all="ignore"):
        if batches is not None:
            match_activations(matching, program, partners, batches, real_type(b.model))
            matching = finished_as_a_copy(matching, options.deadline)
        elif (copy := match_as_a_copy(matching, options.deadline, options.progress)) is not None:
            matching = copy
        else:
            options = options.for_a_long_search()
            matching = search(matching, options.deadline, options.progress)
    notes = *options.notes_on_time(), *_notes(coupling.left_alone, matching, partners)
    notes += b.training.notes

    rewritten, check = _checked(b, matching, options)
    if not _has_passed(check) and matching.factors:
        # A scale can overflow a narrow type, or hide from the test. An order changes no number.
        for scaling in list(matching.factors):
            matching.set_factors(scaling, None)
        notes = *notes, "Signs and scales were left alone, since moving them failed the check."
        rewritten, check = _checked(b, matching, options)
    if check is not None and not _has_passed(check):
        return ModelAlignment(_trace=trace, check=check, obstacle=unproved(check), notes=notes)
    squares, largest = _gaps(matching)
    return WholeAlignment(
        _trace=trace,
        _rewritten=rewritten,
        check=check,
        notes=notes,
        distance=_distance(squares.values()),
        largest_difference=largest,
        groups=tuple(
            _described(matching, group, squares)
            for group in coupling.groups
            if group.pinned is None or matching.scalings[group]
        ),
    )


def _vocabulary(program: Program) -> int:
    """The rows of the largest stored table that the input indexes, or 0."""
    lookups = (x for x in program.nodes if x.op is Op.LOOKUP and x.varies)
    tables = (program.nodes[x.operands[0]] for x in lookups)
    return max((table.shape[0] for table in tables if not table.varies), default=0)


def _checked(
    b: Editable, matching: Matching, options: AlignOptions
) -> tuple[Rewritten, WholeComparison | None]:
    rewritten = b.rewritten(edits := matching.edits())
    if not edits:
        return rewritten, None
    options.progress("Checking the result against B")
    return rewritten, rewritten.check(progress=options.progress)


def _has_passed(check: WholeComparison | None) -> bool:
    return check is None or check.verdict is Verdict.EQUIVALENT


@np.errstate(all="ignore")
def _gaps(matching: Matching) -> tuple[dict[TensorBlock, Floats], float]:
    """`Gap.squares` of each block, and the largest difference. An exact copy needs neither."""
    if all(map(matching.is_exact, matching.ours)):
        return {}, 0.0
    gaps = {x: matching.gap(x) for x in matching.ours}
    return {x: gap.squares for x, gap in gaps.items()}, max(x.largest for x in gaps.values())


def _distance(squares: Iterable[Floats]) -> float:
    ours, theirs, gap = sum(squares, np.zeros(3))
    return math.sqrt(gap / (ours + theirs)) if gap else 0.0


def _described(
    matching: Matching, group: Group, squares: Mapping[TensorBlock, Floats]
) -> AlignedGroup:
    def changed(is_sign: bool) -> int:
        used = (x for x in group.scalings if x.is_sign == is_sign and x in matching.factors)
        return int(np.any([matching.factors[x] != 1 for x in used], axis=0).sum())

    distance = _distance(squares[x] for x in group.blocks if x in squares)
    partners = matching.origins[group].ravel()
    return AlignedGroup(group.name, partners, changed(True), changed(False), distance)


def _notes(
    left_alone: Sequence[str], matching: Matching, partners: Mapping[Weight, Weight]
) -> list[str]:
    notes = list(left_alone[:_LISTED_NOTES])
    if (more := len(left_alone) - _LISTED_NOTES) > 0:
        notes.append(f"Channels keep their order at {more:,} more such places.")
    if alone := [x.name for x in matching.coupling.blocks if x not in partners]:
        notes.append(f"A has no tensor of the same name and shape for {listed(alone, 3)}.")
    return notes


def _on_data(b: Editable, options: AlignOptions) -> tuple[Program, Iterator[Tensors]]:
    """A program for one batch, and batches that are all of its shape."""
    assert options.data is not None
    runner = Runner(b.model, options.data)
    one = b.model.lower(runner.inputs(options.data.first))
    computed = sum(math.prod(x.shape) for x in one.nodes if x.varies)
    size = runner.fixed_rows or min(_MOST_ROWS, max(1, _COMPUTED_AT_ONCE // computed))
    batches = options.batches(size)
    first = next(batches)
    filled = (take_rows(x, np.arange(count_rows(first)) % count_rows(x)) for x in batches)
    return b.model.lower(runner.inputs(first)), map(runner.inputs, chain([first], filled))
