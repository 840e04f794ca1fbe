"""A state dict of dense layers that is held in memory."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from netident.errors import InputError, import_extra
from netident.files import atomic_path, check_destination
from netident.formats import examples
from netident.formats.checkpoint import chain
from netident.formats.checkpoint.tensors import TORCH_SUFFIXES, Checkpoint
from netident.formats.failures import reading
from netident.formats.stored_network import Activations, StoredNetwork, chain_wiring
from netident.model.dense import DenseModel
from netident.network import Network
from netident.parallel import silent
from netident.rewriting.editable import Edits, Rewritten
from netident.rewriting.stored import DenseTensors
from netident.routing.sides import Side


@dataclass(frozen=True, eq=False)
class StateSide(Side):
    """Read as a file of weights is, with the options of `load`."""

    activation: Activations = None
    layers: str | Sequence[str] | None = None

    @cached_property
    def stored(self) -> Checkpoint:
        with self.tensors()() as tensors:
            return Checkpoint(tensors.path, tensors.entries, ordered=True)

    @cached_property
    def is_more_than_a_chain(self) -> bool:
        return chain.is_more_than_a_chain(self.stored)

    @cached_property
    def network(self) -> Network:
        with reading(self.stored.path):
            return chain.read_chain(self.stored, self.activation, self.layers, silent)


class StateDict(DenseTensors):
    """`Rewritten.model` is a copy of the dictionary, with the same kinds of array."""

    side: StateSide

    def __init__(self, side: StateSide) -> None:
        tensors = {name: side.stored.whole(name) for name in side.stored}
        wiring = chain_wiring(side.stored, side.activation, side.layers)
        super().__init__(side, StoredNetwork(side.network, side.name, tensors, wiring), None)

    def _rewritten(self, edits: Edits) -> Rewritten:
        arrays = {weight.name: x for weight, x in edits.items()}

        def edited(place: examples.Place, old: Any) -> Any:
            new = np.array(arrays.get(".".join(map(str, place)), examples.as_numpy(old)))
            if isinstance(old, np.ndarray):
                return new
            from netident.formats.live.torch_arrays import as_tensor

            return as_tensor(new, old.dtype, old.device)

        side = replace(self.side, source=examples.mapped(edited, self.side.source))
        return Rewritten(
            self,
            lambda: side.source,
            lambda: nullcontext(DenseModel(side.network, "the rewritten model")),
            partial(_write, side),
        )

    def is_own_kind(self, path: Path) -> bool:
        return path.suffix.lower() == ".safetensors" or super().is_own_kind(path)

    def _check_name(self, path: Path) -> None:
        if check_destination(path).suffix.lower() not in (".safetensors", *TORCH_SUFFIXES):
            raise InputError(f"Cannot write {path}: name a file ending in .safetensors or .pt.")


def _write(side: StateSide, path: Path) -> None:
    with atomic_path(path) as scratch:
        if path.suffix.lower() in TORCH_SUFFIXES:
            import_extra("torch", "torch").save(side.source, scratch)
        else:
            from safetensors.numpy import save_file

            save_file(
                {k: np.require(side.stored.whole(k), None, "C") for k in side.stored}, scratch
            )
