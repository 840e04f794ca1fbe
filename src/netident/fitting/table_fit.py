"""`fit`: the smallest network that explains a table, with a verdict and standard errors."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from netident.activations import Activation, ActivationLike, get_activation
from netident.arrays import DEFAULT_SEED, Floats, Seed, generator
from netident.errors import InputError
from netident.fitting.assessment import Assessment, Checked
from netident.fitting.chain import Chain, Units
from netident.fitting.restarts import INTERRUPTED, Restarts, one_thread
from netident.fitting.result import Fit
from netident.fitting.rows import StandardRows
from netident.fitting.sample import LEAST_HELD_OUT, checked_noise, checked_table, hold_out
from netident.fitting.uncertainty import canonical, identified_neurons, presented, standard_errors
from netident.network import Network
from netident.network.outcome import Interrupted, Status, checked_tolerance
from netident.numerics.device import open_device
from netident.parallel import Heartbeat, Progress, deadline_after, silent

MAX_DEPTH = 8
"""Far past what the search can fit, so that a width given as a depth is refused."""

_MARGIN = 0.5
"""Of the tolerance, for the fitted rows: held-out ones do worse."""
_PEAK_OVER_RMS = 20.0
"""The residuals of an approximation peak at the edge of the data."""


def fit(
    X: ArrayLike,
    y: ArrayLike,
    *,
    activation: ActivationLike | None = None,
    depth: int | None = None,
    noise: ArrayLike | None = None,
    effort: float = 1.0,
    timeout: float | None = None,
    tolerance: float | None = None,
    rng: Seed = DEFAULT_SEED,
    executor: Executor | None = None,
    device: str | None = None,
    progress: Progress = silent,
    locate: Callable[[int], str] = "index {}".format,
) -> Fit:
    """Find the smallest network that explains `y` as a function of `X`, down to its noise.

    Args:
        X: Shape (rows, inputs). Columns may be unscaled and correlated.
        y: Shape (rows,) or (rows, outputs).
        activation: Left out, the common ones are tried. Sigmoid is then reported as tanh.
        depth: The number of hidden layers. Left out, none to three are tried.
        noise: The standard deviation of the noise in `y`, if known: one number, or one for each
            output. Left out, residuals count as noise only if they show no pattern.
        effort: Multiplies the work that each search may spend.
        timeout: Seconds, after which the search ends and its best network is judged.
        tolerance: Accept any network that is within this share of each output's spread on every
            row, whether or not its residuals are noise.
        executor: Runs the searches side by side. The result does not depend on it.
        device: A torch device for the fitting loop, such as "cuda". None is NumPy.
        locate: Turns a row's index into the words that a message names it by.

    Raises:
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the best fit so far.
    """
    inputs, targets = checked_table(X, y)
    stated = checked_noise(noise, targets.shape[1])
    wanted = _checked_options(activation, depth, effort)
    accepted, deadline = checked_tolerance(tolerance), deadline_after(timeout)
    open_device(device)
    random = generator(rng)
    fitted, held = hold_out(inputs, targets, random)
    if len(fitted) < LEAST_HELD_OUT or not np.ptp(inputs[fitted], axis=0).any():
        return _without_search(inputs, targets)
    with one_thread(), Heartbeat(progress) as report:
        units = Units.of(inputs[fitted], targets[fitted])
        rows = StandardRows.of(units, inputs[fitted], targets[fitted], stated)
        seed = int(random.integers(1 << 62))

        def assess(chain: Chain, count: int) -> Assessment:
            return Assessment(canonical(chain, units), rows.first(count), stated is not None, seed)

        def close_enough(chain: Chain) -> bool:
            if accepted is None:
                return False
            return np.abs(chain.network(rows.inputs) - rows.targets).max() <= _MARGIN * accepted

        # A search need not go far below what the caller accepts.
        sought = replace(rows, floor=np.maximum(rows.floor, (accepted or 0) / _PEAK_OVER_RMS))
        restarts = Restarts(
            sought, assess, random, effort, executor, device, report, deadline, close_enough
        )
        chosen, assessment = restarts.run(wanted, depth)
        present = partial(presented, units=units, activation=chosen)
        # What is checked is the network that the caller gets, in the table's own units.
        residuals = (targets - present(assessment.chain).network(inputs)) / units.output_scale
        magnitudes = np.abs(targets) / np.hypot(units.output_mean, units.output_scale)
        table = Checked(residuals, magnitudes, fitted, held, locate)
        report("Judging the best network")
        result = _conclude(assessment, table, units, present, inputs)
    if accepted is not None:
        result = _held_to(accepted, result, float(np.abs(residuals).max()))
    if restarts.stopped and not result.success:
        message = f"{restarts.stopped}. Of the best network so far: {result.message}"
        result = replace(result, status=Status.BUDGET_SPENT, message=message)
    if restarts.stopped == INTERRUPTED:
        raise Interrupted(result)
    return result


def _held_to(tolerance: float, result: Fit, worst: float) -> Fit:
    """The verdict under the caller's tolerance, given the largest residual of all rows."""
    if result.success and worst <= tolerance:
        return result
    unknown = tuple(np.zeros_like(marks) for marks in result.identified)
    if worst > tolerance:
        miss = f"A row is off by {worst:.1e} of the spread, above the tolerance {tolerance:g}."
        if result.success:
            return replace(result, status=Status.NO_FIT, message=f"{miss} That is the rows' noise.")
        return replace(result, message=f"{miss} {result.message}")
    message = (
        f"The network matches every row to the tolerance {tolerance:g}, held-out rows included, "
        "and only to that: the layout and weights behind the table may differ."
    )
    return replace(
        result, status=Status.SUCCESS, message=message, identified=unknown, tolerance=tolerance
    )


def _checked_options(
    activation: ActivationLike | None, depth: int | None, effort: float
) -> Activation | None:
    if depth is not None and not (isinstance(depth, Integral) and 0 <= depth <= MAX_DEPTH):
        raise InputError(f"depth counts hidden layers, from 0 to {MAX_DEPTH}; got {depth!r}.")
    if not (isinstance(effort, Real) and 0 < effort < np.inf):
        raise InputError(f"effort is a positive number, not {effort!r}.")
    wanted = None if activation is None else get_activation(activation)
    if wanted and wanted.is_identity:
        raise InputError("Hidden layers without an activation add nothing. Use depth 0.")
    return wanted


def _conclude(
    assessment: Assessment,
    table: Checked,
    units: Units,
    present: Callable[[Chain], Chain],
    inputs: Floats,
) -> Fit:
    network, held = present(assessment.chain).network, table.held_out
    objection = assessment.objection(table)
    errors = standard_errors(assessment.model, assessment.covariance_root, units, present)
    return Fit(
        status=objection.status if objection else Status.SUCCESS,
        message=objection.reason if objection else _success_message(assessment, units),
        network=network,
        queries=len(inputs),
        error=float(np.abs(table.residuals[held]).max()),
        identified=tuple(
            marks & (not objection and not assessment.patterned)
            for marks in identified_neurons(network, errors, assessment.undetermined)
        ),
        noise=assessment.noise * units.output_scale,
        weight_errors=tuple(matrix[:, :-1] for matrix in errors),
        bias_errors=tuple(matrix[:, -1] for matrix in errors),
        undetermined=tuple(
            f"{layer.name}[{neuron}]"
            for layer, loose in zip(network.hidden, assessment.undetermined, strict=True)
            for neuron in np.flatnonzero(loose)
        ),
        held_out=held,
        predictions=network(inputs[held]),
        residuals=table.residuals[held] * units.output_scale,
    )


def _success_message(assessment: Assessment, units: Units) -> str:
    if assessment.exact:
        sentences = ["The network explains the table to rounding, held-out rows included."]
    else:
        sentences = ["The network explains the table down to its noise, held-out rows included."]
    sentences.append("Not excluded: a neuron that acts away from the rows, or below their noise.")
    if assessment.patterned:
        sentences.append(
            "The residuals are within the stated noise but follow a pattern, so the weights may "
            "be further off than their standard errors say."
        )
    if count := int(units.redundant.sum()):
        sentences.append(
            f"{count} input(s) are constant or follow from the others, which leaves the weights "
            "on them and the first biases open."
        )
    return " ".join(sentences)


def _without_search(inputs: Floats, targets: Floats) -> Fit:
    weights = np.zeros((targets.shape[1], inputs.shape[1]))
    return Fit(
        status=Status.TOO_FEW_ROWS,
        message=f"It takes {2 * LEAST_HELD_OUT} rows with different inputs to fit and check "
        "anything. Add rows.",
        network=Network.from_layers([weights], [targets.mean(axis=0)], []),
        queries=len(inputs),
        error=np.inf,
        identified=(),
        noise=targets.std(axis=0),
        weight_errors=(weights + np.inf,),
        bias_errors=(np.full(len(weights), np.inf),),
        undetermined=(),
        held_out=np.arange(0),
        predictions=targets[:0],
        residuals=targets[:0],
    )
