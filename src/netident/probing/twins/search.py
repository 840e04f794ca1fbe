"""`twin`: a network that passes the same tests as a given one, and is another function."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from netident.answers import truth
from netident.arrays import DEFAULT_SEED, Floats, Seed, generator, real_array
from netident.display import count, describe_point, listed
from netident.errors import InputError
from netident.network import FLOAT64, Box, BoxLike, Network, as_box
from netident.network.box import SEARCHABLE
from netident.network.parameters import rows_of, unflatten
from netident.oracle.counting import OutOfTime
from netident.parallel import Heartbeat, Progress, deadline_after, silent
from netident.probing.thresholds import ON_KINK
from netident.probing.twins.gaps import Task, TwinCandidate
from netident.probing.twins.outputs import SpanningOutputs, spanning_outputs
from netident.probing.twins.slack import Slack, Unknowns
from netident.probing.twins.spare import with_extra_neuron, with_idle_neuron, with_moved_kink
from netident.probing.twins.stretching import Stretcher
from netident.probing.twins.unseen import along_unseen_direction
from netident.scope import qualified

_WIDENINGS = (1.0, 4.0, 256.0)
"""Of the points' range, in turn: a witness among ordinary inputs says most."""
_IDLE = " One of its neurons is idle on the points, so they set no limit to the gap."
_OUT_OF_TIME = (
    "Ran out of time before a twin of the same shape was found. Nothing is shown either way. "
    "Raise the timeout."
)
_UNSEEN = " The points never vary along some direction, so they leave the weights on it free."


@dataclass(frozen=True, eq=False, kw_only=True)
class Twin:
    """A network that agrees with another on some points and differs at `witness`.

    Attributes:
        network: Of the same shape as the original. None, like `witness`, if none was found.
        gap: The largest difference of an output at `witness`.
        agreement: The largest difference on the points, which is float64 rounding.
        loose: The hidden neurons whose weights the points were found not to determine.
        locally_unique: Whether the points determine the weights among nearby ones, up to
            rescaling neurons. A distant twin may still exist.
        wider: If `network` is None, the twin with one more neuron.
        timed_out: Whether the timeout ended the search. A twin found by then is still a twin.
    """

    message: str
    network: Network | None = None
    witness: Floats | None = None
    gap: float = 0.0
    agreement: float = 0.0
    loose: tuple[str, ...] = ()
    locally_unique: bool = False
    wider: Twin | None = None
    timed_out: bool = False

    def __bool__(self) -> bool:
        # Finding none never shows that there is none.
        return truth(self.network is not None or None, "Test `result.network is not None`.")

    def __str__(self) -> str:
        lines = [self.message]
        if self.witness is not None:
            lines.append(f"witness  {describe_point(self.witness)}")
        if self.loose:
            lines.append(f"loose    {count(len(self.loose), 'neuron')}: {listed(self.loose)}")
        return "\n".join([*lines, *([str(self.wider)] if self.wider is not None else [])])


def check_points(points: ArrayLike, n_inputs: int | None) -> Floats:
    rows = real_array(points, "The points")
    if rows.ndim == 1 and n_inputs == 1:
        rows = rows[:, None]
    if rows.ndim != 2 or not rows.size or n_inputs not in (None, rows.shape[1]):
        raise InputError(
            f"The points must have shape (n, {n_inputs or 'inputs'}) with n > 0, not {rows.shape}."
        )
    if not (usable := (np.abs(rows) < SEARCHABLE).all(axis=1)).all():
        raise InputError(f"Point {usable.argmin()} holds NaN, infinity or a number beyond 1e100.")
    return rows


def twin(
    network: Network,
    points: ArrayLike,
    *,
    box: BoxLike | None = None,
    timeout: float | None = None,
    rng: Seed = DEFAULT_SEED,
    progress: Progress = silent,
) -> Twin:
    """Build a network, no wider, that agrees with `network` on `points` and differs elsewhere.

    Args:
        box: Where the witness must lie. By default it is sought within the range of the points,
            and further out only if there is none.
        timeout: Seconds, after which the best twin so far is returned, or else nothing is shown.
    """
    if not isinstance(network, Network):
        raise InputError(
            f"twin takes a Network, not a {type(network).__name__}. See also twin_pair."
        )
    network.require_unquantised("find a twin of")
    deadline = deadline_after(timeout)
    with np.errstate(all="ignore"), Heartbeat(progress) as report:
        result = _find_twin(network, points, box, rng, deadline, report)
    return replace(result, message=qualified(result.message, network.scope))


def _find_twin(
    network: Network,
    points: ArrayLike,
    box: BoxLike | None,
    rng: Seed,
    deadline: float,
    progress: Progress,
) -> Twin:
    if network.head is not None and network.n_outputs == 1:
        raise InputError("A softmax over one output is constant, so this network has no twin.")
    rows = np.unique(check_points(points, network.n_inputs), axis=0)
    region = _range_of(rows) if box is None else as_box(box, network.n_inputs).check_searchable()
    rng = generator(rng)
    # A twin rounded to the original's precision would no longer agree.
    network = replace(network, precision=FLOAT64)
    tasks = [Task(network, rows, _widened(region, x), rng, deadline) for x in _WIDENINGS]
    if not np.isfinite(tasks[0].tolerance).all():
        raise InputError("The network's values overflow float64 on these points.")
    result = _of_same_shape(tasks if box is None else tasks[:1], progress)
    if result.network is None:
        progress("Adding a neuron")
        if extra := next(filter(None, map(with_extra_neuron, tasks)), None):
            wider = _record(tasks[0], "A twin with one more neuron", extra, _IDLE)
            return replace(result, wider=wider)
    return result


def _of_same_shape(tasks: list[Task], progress: Progress) -> Twin:
    first, loose = tasks[0], tuple[str, ...]()
    # Spare neurons need no Jacobian, so they go first, in case that takes all the time.
    found, few = _without_slack(first), spanning_outputs(first.network)
    try:
        progress("Finding the weights that the points leave free")
        network = first.network if few is None else few.reduced
        unknowns = Unknowns(network, first.points, first.rng)
        slack = Slack(network, first.points, unknowns, first.deadline)
        loose = _loose_neurons(slack)
        for task in tasks:
            if found or task.out_of_time:
                break
            found = None if task is first else _without_slack(task)
            found = found or _along_slack(task, slack, few, progress)
        if not (found or first.out_of_time):
            unique, reason = _explain_absence(slack, few is None or few.is_faithful, first.deadline)
            return Twin(message=reason, loose=loose, locally_unique=unique)
    except OutOfTime:
        pass
    if found is None:
        return Twin(message=_OUT_OF_TIME, loose=loose, timed_out=True)
    result = _record(first, "A twin of the same shape", *found)
    return replace(result, loose=loose, timed_out=first.out_of_time)


def _range_of(points: Floats) -> Box:
    """The bounding box. An input that never varies gets the typical range of the others."""
    box = Box(points.min(axis=0), points.max(axis=0))
    varying = box.radius[box.radius > 0]
    usual = np.median(varying) if len(varying) else max(1.0, np.abs(points).max())
    padding = np.where(box.radius > 0, 0.0, usual)
    return Box(box.low - padding, box.high + padding)


def _widened(box: Box, factor: float) -> Box:
    padding = (factor - 1) * (box.radius if box.radius.any() else 1.0)
    return Box(box.low - padding, box.high + padding)


def _without_slack(task: Task) -> tuple[TwinCandidate, str] | None:
    """A twin that the points do not limit, and why they do not."""
    if found := with_idle_neuron(task):
        return found, _IDLE
    if found := along_unseen_direction(task):
        return found, _UNSEEN
    return None


def _along_slack(
    task: Task, slack: Slack, few: SpanningOutputs | None, progress: Progress
) -> tuple[TwinCandidate, str] | None:
    stretched = Stretcher(replace(task, network=slack.network), slack, progress).run()
    if stretched and few:
        stretched = task.widest_gap(few.expand(stretched.network, task.points), stretched.witness)
        stretched = stretched if task.is_twin(stretched) else None
    candidates = [*with_moved_kink(task), stretched]
    best = max(filter(None, candidates), key=lambda candidate: candidate.gap, default=None)
    return best and (best, "")


def _record(task: Task, title: str, found: TwinCandidate, note: str) -> Twin:
    agreement = float(np.abs(found.network(task.points) - task.outputs).max())
    message = (
        f"{title} agrees on all {count(len(task.points), 'distinct point')} "
        f"{f'to {agreement:.0e}' if agreement else 'exactly'}, and differs by "
        f"{found.gap:.3g} at the witness. The outputs on the points span "
        f"{np.ptp(task.outputs, axis=0).max():.3g}.{note}"
    )
    return Twin(
        message=message,
        network=found.network,
        witness=found.witness,
        gap=found.gap,
        agreement=agreement,
    )


def _loose_neurons(slack: Slack) -> tuple[str, ...]:
    network, unknowns = slack.network, slack.unknowns
    moving = unknowns.embed((slack.moving & slack.is_complete).astype(np.float64))
    if slack.absorbs_any_change:
        # The unknowns can make up for any change of the parameters that were left out.
        moving += unknowns.left_out
    marks = unflatten(network, moving)
    names = []
    for index, layer in enumerate(marks.hidden):
        readout = marks.output.weights.get(index, np.zeros((0, layer.width)))
        rows = np.column_stack([rows_of(layer), readout.T])
        loose = rows.any(axis=1) | unknowns.starved[index]
        names += [f"{layer.name}[{neuron}]" for neuron in np.flatnonzero(loose)]
    return tuple(names)


def _explain_absence(slack: Slack, faithful: bool, deadline: float) -> tuple[bool, str]:
    """Whether local uniqueness was shown, and what can be said.

    Args:
        faithful: Whether the outputs show the values whose Jacobian was factored.
    """
    network, points, unknowns = slack.network, slack.points, slack.unknowns
    opening, closing = "No twin of the same shape was found", "Nothing is shown either way."
    if not (faithful and (slack.is_complete or slack.is_rigid)):
        return False, f"{opening}, but there are too many outputs to examine all. {closing}"
    if not slack.is_rigid:
        return False, (
            f"{opening}, though the weights are free, or nearly so, in "
            f"{count(slack.freedom or 1, 'direction')}. {closing}"
        )
    if unknowns.left_out.any():
        return False, (
            f"{opening}, but only {len(unknowns):,} of the {network.n_parameters:,} parameters "
            f"could be examined together. {closing}"
        )
    on_kink = np.zeros(len(points), dtype=bool)
    for layer, heights in zip(network.layers, network.trace(points)[0], strict=True):
        for level in layer.activation.breakpoints:
            on_kink |= (np.abs(heights - level) <= ON_KINK * np.abs(heights).max(axis=0)).any(
                axis=1
            )
    if on_kink.all() or (
        on_kink.any() and not Slack(network, points[~on_kink], unknowns, deadline).is_rigid
    ):
        return False, (
            f"{opening}, but the weights are held only with the help of "
            f"{count(int(on_kink.sum()), 'point')} on kinks, where derivatives prove nothing. "
            f"{closing}"
        )
    return True, (
        "There is no twin of the same shape nearby: the outputs on the points have full rank in "
        "the weights. This shows local uniqueness only; a distant twin may exist."
    )
