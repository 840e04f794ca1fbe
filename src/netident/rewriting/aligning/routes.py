"""`align` for anything that users hand over: as two dense networks, or as whole models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from netident import formats
from netident.alignment.assignment import Moves
from netident.alignment.dense import check_alignable
from netident.errors import InputError, MismatchError
from netident.formats.data import open_data
from netident.formats.stored_network import Activations
from netident.lineage import Lineage, TracedPair, lineage_of_traced, trace_lineage
from netident.model import Model, Op
from netident.network import Network
from netident.parallel import Progress, silent
from netident.rewriting.aligning.dense import DenseAligner, hidden_groups
from netident.rewriting.aligning.options import AlignOptions
from netident.rewriting.aligning.result import ModelAlignment
from netident.rewriting.aligning.whole import align_whole
from netident.rewriting.editable import Editable, Rewritten, by_port, editable_of, has_a_graph
from netident.rewriting.state import StateDict, StateSide
from netident.rewriting.stored import open_stored, read_back
from netident.routing.routes import ModelPair
from netident.routing.sides import Side
from netident.scope import merged

_MOST_COPIED = 1 << 26
"""Weights of both models, or 256 MB, that a result may hold for a lineage not yet asked for."""
_NOT_ASKED = "Only the lineage was asked for."


def align(
    a: Any,
    b: Any,
    *,
    example: Any = None,
    data: Any = None,
    flip: bool = True,
    rescale: bool = True,
    pad: bool = False,
    rearrange: bool = True,
    activation: Activations = None,
    layers: str | Sequence[str] | None = None,
    timeout: float | None = None,
    progress: Progress = silent,
) -> ModelAlignment:
    """Say how `b` is related to `a`, and rearrange it to sit closest, with its function unchanged.

    Each is a `Network`, the path of a model file or of a Hugging Face folder, a torch module, or
    a state dict of dense layers. Neither is changed. The result has been compared with `b`.

    Args:
        example: An input that gives shapes and types, as for `compare`. Files need none.
        data: Inputs, one to a row. Channels are then matched by their values on these.
        flip: Change signs where that is a symmetry.
        rescale: Move positive factors from one layer to the next where that is a symmetry.
        pad: For dense networks: where `b` is narrower, add zero neurons, so that partners share
            their positions. `model` is then a `Network`.
        rearrange: If false, give only the lineage, which is much quicker for large models.
        activation, layers: For weights without a graph, as for `load`.
        timeout: Seconds for the lineage and the search, which then give their best. By default
            only the search between unlike whole models has a limit, of 60. The check has none.
    """
    read = partial(formats.load, activation=activation, layers=layers)
    options = AlignOptions(
        Moves(flip, rescale),
        pad,
        None if data is None else open_data(data),
        timeout,
        progress,
        rearrange,
    )
    first, second = (
        StateSide(x.source, x.kind, x.name, read, activation, layers) if x.kind == "state" else x
        for x in (Side.of(a, read, "A"), Side.of(b, read, "B"))
    )
    return Aligner((first, second), options, example, activation, layers, as_network=pad).run()


@dataclass(eq=False)
class Aligner:
    """
    Attributes:
        as_network: Whether the result is wanted as a `Network`, whatever B's format.
    """

    sides: tuple[Side, Side]
    options: AlignOptions
    example: Any = None
    activation: Activations = None
    layers: str | Sequence[str] | None = None
    as_network: bool = False

    def __post_init__(self) -> None:
        data, example = self.options.data, self.example
        is_needed = any(x.kind in ("module", "folder") and has_a_graph(x) for x in self.sides)
        if example is None and data is not None and is_needed:
            example = data.in_form(data.first)
        is_dense = self.as_network or self.layers is not None
        self._pair = ModelPair(self.sides, example, dense_only=is_dense, vouched=True)

    @cached_property
    def _models(self) -> tuple[Model, Model]:
        if self._pair.networks is None and self._pair.lacks_a_graph:
            lacking = next(
                x.name for x in self.sides if not has_a_graph(x) and x.is_more_than_a_chain
            )
            raise InputError(
                f"{lacking} holds weights only, which do not say how they are wired. Pass the "
                "torch module or the Hugging Face folder, or export it to ONNX. For a file of "
                "dense layers, name them in order with --layers."
            )
        return self._pair.models(self.options.progress)

    def _editable(self, index: int) -> Editable | None:
        """None for a side that has no format but the network's, or of which only a part is read."""
        side, networks = self.sides[index], self._pair.networks
        if networks is None:
            model = self._models[index]
            return editable_of(side, model, self._pair.example) if has_a_graph(side) else None
        if self.as_network or any(x.left_out for x in networks[index].scope if side.kind != "onnx"):
            return None
        if isinstance(side, StateSide):
            return StateDict(side)
        if not has_a_graph(side):
            return open_stored(side, activation=self.activation, layers=self.layers)
        model = self._models[index] if side.kind == "module" else side.model(None, ())
        return editable_of(side, model, self._pair.example if side.kind == "module" else None)

    @cached_property
    def editable(self) -> Editable | None:
        return self._editable(1)

    def check_destination(self, path: Path) -> None:
        """Refuse a name before the work. Another kind of file than B's asks for a `Network`."""
        if not self.options.rearrange:
            raise InputError("--no-rearrange leaves nothing for -o to write. Give one of them.")
        if self.editable and (self._pair.networks is None or self.editable.is_own_kind(path)):
            self.editable.check_destination(path)
        else:
            formats.check_model_path(path)
            self.as_network, self.editable = True, None

    @property
    def networks(self) -> tuple[Network, Network] | None:
        return self._pair.networks

    def run(self) -> ModelAlignment:
        if (networks := self._pair.networks) is None:
            return self._as_models(self._traced_models())
        a, b = networks
        if a.n_inputs != b.n_inputs:
            raise MismatchError(
                f"A takes {a.n_inputs} inputs and B takes {b.n_inputs}. Select corresponding "
                "parts with --layers or --until."
            )
        editable, scope = self.editable, merged(a.scope, b.scope)
        nodes = editable.program.nodes if editable and has_a_graph(editable.side) else ()
        is_unrolled = any(node.op is Op.CONV for node in nodes)
        if is_unrolled and has_a_graph(self.sides[0]):
            return self._as_models(self._traced_models())
        # Networks never change, so their lineage can wait until it is asked for.
        trace = partial(trace_lineage, a, b, timeout=self.options.lineage_timeout)
        if not self.options.rearrange:
            return ModelAlignment(_trace=trace, obstacle=_NOT_ASKED, scope=scope)
        try:
            check_alignable(a, b)
        except InputError as error:
            return ModelAlignment(_trace=trace, obstacle=str(error), scope=scope)
        aligner = DenseAligner(a, b, trace, self.options)
        if editable is None:
            return aligner.as_network()
        if is_unrolled:
            return aligner.as_network(
                obstacle="It has convolutions, and A is only a dense network. Give A as ONNX or as "
                "a module, or write B's unrolled network to a .npz file."
            )
        return self._in_own_format(aligner, editable, trace) or aligner.as_network(
            "B's own tensors cannot hold this order, so the result is a plain network."
        )

    def _in_own_format(
        self, aligner: DenseAligner, editable: Editable, trace: Callable[[], Lineage]
    ) -> ModelAlignment | None:
        assert self.networks is not None
        try:
            groups = hidden_groups(editable.coupling, self.networks[1])
        except InputError:  # A Keras layer that only the dense reader knows.
            return None
        if groups is not None:
            return aligner.in_own_format(editable, groups, self._read_back)
        # Residual sums tie layers together that a `Network` could reorder one by one.
        if (reference := self._editable(0)) is None:
            return None
        whole = align_whole(reference, editable, trace, self.options)
        return None if whole.obstacle else replace(whole, scope=self.networks[1].scope)

    def _read_back(self, rewritten: Rewritten) -> Network:
        side = self.sides[1]
        if isinstance(side, StateSide):
            return replace(side, source=rewritten.model).network
        if side.kind != "module":
            read = partial(formats.load, activation=self.activation, layers=self.layers)
            return read_back(side.source, rewritten.write, read)
        assert self.networks is not None
        edited = replace(side, source=rewritten.model)
        return edited.module_as_network(self._pair.example, self.networks[0])

    def _traced_models(self) -> Callable[[], Lineage]:
        example = by_port(self.sides[0], self._models[0], self._pair.example)
        self.options.progress("Tracing both models")
        traced, options = TracedPair.of(self._models, example), self.options.started()
        # The user may go on to change a model, so only a copy can wait until it is asked for.
        can_wait = traced.size <= _MOST_COPIED and options.timeout is None
        trace = partial(
            lineage_of_traced,
            traced.with_copied_weights() if can_wait else traced,
            timeout=options.lineage_timeout,
            progress=options.progress,
        )
        if can_wait:
            return cache(trace)
        lineage = trace()
        return lambda: lineage

    def _as_models(self, trace: Callable[[], Lineage]) -> ModelAlignment:
        if not self.options.rearrange:
            found = ModelAlignment(_trace=trace, obstacle=_NOT_ASKED)
        elif (a := self._editable(0)) is None or (b := self.editable) is None:
            obstacle = (
                "One of the two is read as a dense network, and one is quantised or is more than "
                "dense layers. Give both as ONNX files, or both as torch modules."
            )
            found = ModelAlignment(_trace=trace, obstacle=obstacle)
        else:
            found = align_whole(a, b, trace, self.options)
        return replace(found, scope=merged(*(getattr(x, "scope", ()) for x in self._models)))
