"""`probes`: choosing a design that suits a network, and building it."""

import time
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.errors import InputError
from netident.network import Box, BoxLike, Network, as_box
from netident.parallel import Heartbeat, Progress, deadline_after, silent
from netident.probing import guarantees
from netident.probing.designs.clouds import place_clouds
from netident.probing.designs.crossings import FLOAT32_BITS, FLOAT64_BITS
from netident.probing.designs.design import Clouds, Design
from netident.probing.designs.feasible_lines import feasible_lines, given_lines
from netident.probing.designs.frames import Universal
from netident.probing.designs.kinks import Kinks, find_kinks
from netident.probing.designs.parallel_lines import parallel_lines
from netident.probing.designs.region import active_region, input_layer, power_of_two
from netident.probing.probe_set import MAX_OUTPUTS, Probes, Strength
from netident.probing.reference import Schedule, make_reference
from netident.structure.theory.theorems import is_tanh_like

DesignName: TypeAlias = Literal[
    "lines", "compact", "paper", "random", "random-fixed", "universal", "boundaries"
]

_EAGER_OUTPUTS = 1 << 23
"""Beyond this many, expected outputs wait until they are asked for."""
_SEARCH_SHARE, _EVALUATION_SHARE = 0.4, 0.35
"""Of a timeout. The rest is for the steps that cannot be cut short."""
_FEWEST_POINTS = 512
"""One block of rows, which is timed to learn how many a timeout allows."""
_CROWDED = (
    "no line was found on which float64 points can separate all the hyperplanes; some nearly "
    "coincide (reduce can merge such neurons) or lie very far out"
)
_TOO_LARGE = "the design with a theorem would have more outputs than can be saved or verified"
_OUT_OF_BOX = (
    "no line was found that crosses all the hyperplanes inside the box, with room around it"
)


def probes(
    network: Network,
    *,
    design: DesignName | None = None,
    box: BoxLike | None = None,
    lines: tuple[ArrayLike, ArrayLike] | None = None,
    timeout: float | None = None,
    rng: Seed = DEFAULT_SEED,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> Probes:
    """Build inputs that pin `network` down, with its outputs on them and the guarantee.

    Args:
        design: For one ReLU layer of m neurons on d inputs: `"lines"`, 2(m + 1)(d + 1) points;
            `"compact"`, (m + 1)(d + 2); or `"paper"`, (2m + 2)md. For analytic activations and r
            parameters: `"random"`, 2r + 1; `"random-fixed"`, r + 1; or `"universal"`. For any
            network: `"boundaries"`. The default is the first of these that applies.
        box: Keep the points inside `(low, high)`. The paper's and the universal design cannot.
        lines: `(origins, directions)` for the paper's design, in place of those it would choose.
        timeout: Seconds. `"boundaries"` then has fewer points, and may leave more neurons
            unreached. Other designs keep their points, and compute their outputs on first use.
    """
    if not isinstance(network, Network):
        raise InputError(f"probes takes a Network, not a {type(network).__name__}. Use load.")
    network.require_unquantised("build probes for")
    if design is not None and design not in get_args(DesignName):
        raise InputError(f"The design is one of {', '.join(get_args(DesignName))}, not {design!r}.")
    if lines is not None and design != "paper":
        raise InputError("Only the design 'paper' takes lines.")
    if box is not None and design in ("paper", "universal"):
        raise InputError(
            f"The proof of the design {design!r} dictates where its points lie, so it takes no box."
        )
    limits = None if box is None else as_box(box, network.n_inputs).check_searchable()
    deadline, rng = deadline_after(timeout), generator(rng)
    with np.errstate(all="ignore"), Heartbeat(progress) as report:
        report("Placing the points")
        schedule = Schedule(executor, deadline, report)
        result = _place(network, design, limits, lines, rng, schedule)
        if design is None and result.design != "boundaries" and not _can_hold(network, result.size):
            result = _boundaries(network, _TOO_LARGE, limits, rng, schedule)
        result = replace(result, scope=network.scope)
        if result.size * network.n_outputs > MAX_OUTPUTS or result.design == "universal":
            return result
        if result.size * network.n_outputs > _EAGER_OUTPUTS and timeout is None:
            return result
        report(f"Evaluating {result.size:,} points")
        if result.design == "boundaries":  # Its size was chosen to fit.
            schedule = schedule._replace(deadline=np.inf)
        stored = make_reference(network, result.geometry, schedule)
        return replace(result, stored=stored, timed_out=result.timed_out or stored is None)


def _can_hold(network: Network, size: int) -> bool:
    return size * network.n_outputs <= MAX_OUTPUTS


def _place(
    network: Network,
    design: DesignName | None,
    box: Box | None,
    lines: tuple[ArrayLike, ArrayLike] | None,
    rng: np.random.Generator,
    schedule: Schedule,
) -> Probes:
    analytic = all(layer.activation.analytic for layer in network.layers)
    if design == "universal":
        return _universal(network, rng)
    if design in ("random", "random-fixed") or (design is None and analytic):
        if not analytic:
            raise InputError(f"Random points need analytic activations, and this is {network}.")
        return _random(network, design or "random", box, rng, schedule)
    if design == "boundaries":
        return _boundaries(network, "this design was asked for", box, rng, schedule)

    kinks = find_kinks(network)
    if kinks is None:
        reason = "the network is neither analytic nor one hidden layer of ReLU-like neurons"
    elif result := _on_lines(network, kinks, design or "lines", box, lines, rng):
        return result
    else:
        reason = _CROWDED if box is None else _OUT_OF_BOX
    if design is None:
        return _boundaries(network, reason, box, rng, schedule)
    if kinks is None:
        reason = f"it is for one hidden layer of ReLU-like neurons, and this is {network}"
    raise InputError(f"The design {design!r} cannot be built: {reason}. Leave the design out.")


def _record(network: Network) -> partial[Probes]:
    return partial(Probes, network=network, subject=str(network), n_outputs=network.n_outputs)


def _on_lines(
    network: Network,
    kinks: Kinks,
    design: str,
    box: Box | None,
    lines: tuple[ArrayLike, ArrayLike] | None,
    rng: np.random.Generator,
) -> Probes | None:
    if design == "paper":
        part = feasible_lines(kinks, rng) if lines is None else given_lines(kinks, *lines)
        geometry, bits = part and Design(part), FLOAT64_BITS
    else:
        geometry, bits = parallel_lines(kinks, box, rng, compact=design == "compact") or (None, 0)
    if geometry is None:
        return None
    dtype = "float32" if bits == FLOAT32_BITS else "float64"
    return _record(network)(
        design=design,
        geometry=geometry,
        guarantee=guarantees.one_layer(network, kinks, design, dtype),
        strength=Strength.PROVED,
        rival_width=len(kinks),
        dtype=dtype,
    )


def _random(
    network: Network, design: str, box: Box | None, rng: np.random.Generator, schedule: Schedule
) -> Probes:
    all_pairs = design == "random"
    size = (1 + all_pairs) * network.n_parameters + 1
    geometry = place_clouds(network, size, box, rng, _for_search(schedule)).geometry
    if any(isinstance(x, Clouds) and (x.lows == x.highs).any() for x in geometry.parts):
        raise InputError(
            "Random points must vary in every input. Widen the box, or use the design 'boundaries'."
        )
    return _record(network)(
        design=design,
        geometry=geometry,
        guarantee=guarantees.random_points(network, all_pairs=all_pairs),
        strength=Strength.ALMOST_SURE,
    )


def _universal(network: Network, rng: np.random.Generator) -> Probes:
    if not (
        network.is_chain
        and len(network.hidden) == 1
        and is_tanh_like(network.layers[0].activation)
        and network.output.activation.is_identity
        and network.head is None
    ):
        raise InputError(
            "The universal design is for one hidden layer of tanh or sigmoid neurons with affine "
            f"outputs, and this is {network}. Leave the design out."
        )
    region = active_region(*input_layer(network))
    units = power_of_two(np.abs(region.centre) + region.radius)
    part = Universal(network.widths[0], units, int(rng.integers(2**63)))
    return _record(network)(
        design="universal",
        geometry=Design(part),
        guarantee=guarantees.universal(network) if part.exact else guarantees.UNREPRESENTABLE,
        strength=Strength.PROVED if part.exact else Strength.NONE,
        rival_width=network.widths[0] if part.exact else None,
    )


def _cloud_size(network: Network) -> int:
    """Two points a parameter. Where their outputs would be too many, two equations a parameter."""
    size = 2 * network.n_parameters + 1
    # Half of the limit is left for the points that are placed for single neurons and weights.
    if _can_hold(network, 2 * size):
        return size
    # A point tells no more about a layer than the narrowest layer from there on can pass.
    passed = np.minimum.accumulate([max(1, layer.width) for layer in network.layers[::-1]])[::-1]
    sizes = [x.width + sum(block.size for block in x.weights.values()) for x in network.layers]
    return min(int(2 * (sizes / passed).sum()) + 1, MAX_OUTPUTS // (2 * network.n_outputs))


def _for_search(schedule: Schedule) -> Schedule:
    now = time.time()
    return schedule._replace(deadline=now + _SEARCH_SHARE * (schedule.deadline - now))


def _affordable(network: Network, size: int, deadline: float) -> int:
    """How many of `size` points can be evaluated in the time that the search leaves."""
    if deadline == np.inf or size <= _FEWEST_POINTS:
        return size
    region = active_region(*input_layer(network))
    trial, start = Clouds(region.low[None], region.high[None], _FEWEST_POINTS, 0), time.time()
    make_reference(network, Design(trial))
    seconds_per_point = max(time.time() - start, 1e-9) / _FEWEST_POINTS
    fitting = _EVALUATION_SHARE * (deadline - time.time()) / seconds_per_point
    return int(np.clip(fitting, _FEWEST_POINTS, size))


def _boundaries(
    network: Network, reason: str, box: Box | None, rng: np.random.Generator, schedule: Schedule
) -> Probes:
    wanted = _cloud_size(network)
    size, search = _affordable(network, wanted, schedule.deadline), _for_search(schedule)
    geometry, unreached, unused = place_clouds(network, size, box, rng, search)
    timed_out = size < wanted or time.time() > search.deadline
    guarantee = guarantees.boundaries(reason, unreached, unused, in_box=box is not None)
    return _record(network)(
        design="boundaries",
        geometry=geometry,
        guarantee=f"{guarantees.cut_short(size, wanted)} {guarantee}" if timed_out else guarantee,
        strength=Strength.LOCAL,
        unreached=unreached,
        timed_out=timed_out,
    )
