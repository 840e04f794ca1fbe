"""`inspect` and `reduce` for anything that users hand over."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from netident import structure
from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.network import BoxLike, Network
from netident.parallel import Progress, silent
from netident.structure.reducing.reduction import DEFAULT_TIMEOUT, Reduction, check_timeout

if TYPE_CHECKING:
    from netident.rewriting.editable import Editable
    from netident.rewriting.shrinking.results import WholeInspection, WholeReduction
    from netident.rewriting.shrinking.subject import Subject
    from netident.structure import Inspection

WHOLE_MODEL_TIMEOUT = 120.0
"""Each step of the search compares two whole models, which takes seconds."""


def reduce(
    model: Any,
    *,
    example: Any = None,
    exact: bool = False,
    box: BoxLike | None = None,
    atol: float | None = None,
    skips: bool = False,
    canonical: bool = False,
    timeout: float | None = None,
    rng: Seed = DEFAULT_SEED,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> Reduction | WholeReduction:
    """Remove every neuron or channel that can be shown to be redundant.

    A `Network` gives a network, with a proved bound on the gap. A torch module, an ONNX model, a
    Keras file or a Hugging Face folder comes back in its own architecture, once `compare` has
    checked it.

    Args:
        example: An input that gives shapes and types: an array, a tuple, or a dictionary by input
            name. Files and folders need none.
        exact: Do not merge neurons that differ by the rounding of the stored weights. In a whole
            model, remove only what changes no other weight.
        box: Keep the function only here, which frees the neurons that never switch. This and the
            next three need a dense network, and make a `Network` of any model.
        atol: With a box, also merge near-clones while the proved bound stays within this.
        skips: With a box, remove every always-on neuron, by adding skips past its layer.
        canonical: Give the neurons one order, sign and scale.
        timeout: Seconds for the searches: by default 10, or 120 for a whole model.
        executor: Runs the integer programs.
    """
    options: dict[str, Any] = {"exact": exact, "timeout": timeout, "rng": rng, "progress": progress}
    dense = DenseOptions(box, atol, skips, canonical)
    if not isinstance(model, Network):
        model = _subject(model, example)
        is_whole = not dense.are_given and (model.can_be_rewritten or model.is_keras)
        if is_whole and (editable := model.open(progress)):
            return reduce_model(editable, **options)
    return reduce_dense(model, dense, executor=executor, **options)


class DenseOptions(NamedTuple):
    """The options of `reduce` that only the dense method can honour."""

    box: BoxLike | None
    atol: float | None
    skips: bool
    canonical: bool

    @property
    def are_given(self) -> bool:
        return self.box is not None or self.atol is not None or self.skips or self.canonical


def reduce_dense(
    model: Network | Subject, dense: DenseOptions, *, timeout: float | None, **options: Any
) -> Reduction:
    options |= dense._asdict() | {"timeout": DEFAULT_TIMEOUT if timeout is None else timeout}
    if isinstance(model, Network):
        return structure.reduce(model, **options)
    result = structure.reduce(model.network, **options)
    return replace(result, stored_parameters=None if model.is_part else model.stored_parameters)


def reduce_model(
    editable: Editable, *, exact: bool, timeout: float | None, rng: Seed, progress: Progress
) -> WholeReduction:
    from netident.rewriting.shrinking.reducing import reduce_whole

    timeout, rng = WHOLE_MODEL_TIMEOUT if timeout is None else timeout, generator(rng)
    check_timeout(timeout)
    return reduce_whole(editable, exact=exact, timeout=timeout, rng=rng, progress=progress)


def inspect(
    model: Any,
    *,
    example: Any = None,
    near: float = 0.01,
    timeout: float | None = None,
    progress: Progress = silent,
) -> Inspection | WholeInspection:
    """Find what is redundant in a model, and for a dense network what its function determines.

    Args:
        model: A `Network`, the path of a model file or Hugging Face folder, or a torch module.
        example: An input that gives shapes and types. Files and folders need none.
        near: For a dense network: list neurons whose weights and bias are this close to
            another's, relative to their length and up to symmetry.
        timeout: Seconds for the searches: by default 10, or 120 for a whole model.
    """
    if not isinstance(model, Network):
        subject = _subject(model, example)
        is_whole = not subject.is_part and subject.is_more_than_dense
        if is_whole and (editable := subject.open(progress)):
            from netident.rewriting.shrinking.results import WholeInspection

            reduction = reduce_model(
                editable, exact=False, timeout=timeout, rng=DEFAULT_SEED, progress=progress
            )
            return WholeInspection(reduction=reduction)
        model = subject.network
    timeout = DEFAULT_TIMEOUT if timeout is None else timeout
    return structure.inspect(model, near=near, timeout=timeout, progress=progress)


def _subject(model: Any, example: Any) -> Subject:
    # A network needs none of the readers, nor the comparison.
    from netident.rewriting.shrinking.subject import Subject

    return model if isinstance(model, Subject) else Subject.of(model, example)
