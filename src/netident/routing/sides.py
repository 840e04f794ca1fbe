"""One side of a comparison, and the ways to read it: as a network, a whole model, or tensors."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from netident.errors import InputError
from netident.formats import Checkpoint, open_tensors
from netident.formats.checkpoint.chain import is_more_than_a_chain
from netident.formats.checkpoint.config import read_config
from netident.formats.checkpoint.tensors import SUFFIXES, LazyTensor
from netident.formats.examples import arrays_in, as_numpy, is_array
from netident.formats.failures import first_bytes, reading
from netident.network import Network
from netident.network.gated import GatedBlock

if TYPE_CHECKING:
    from netident.comparison.weights.diffing import Opener
    from netident.model import InputPort, Model

ReadNetwork: TypeAlias = Callable[[Path], Network]
SideKind: TypeAlias = Literal["network", "module", "onnx", "folder", "weights", "state", "file"]
"""A "folder" has a Hugging Face configuration. A "file" can only be read as a network.
A "state" is weights in memory."""

_LARGE_BATCH, _CHECKED_PRODUCTS = 1031, 1 << 24
"""A dense module is also checked on a batch past the usual sizes of a chunk, if that is quick."""
_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+(?<!\.onnx)(?<!\.safetensors)")


@dataclass(frozen=True, eq=False)
class Side:
    """
    Attributes:
        source: A `Network`, a `Path`, a torch module, a state dict or an ONNX model.
        read: Reads a file as a network.
    """

    source: Any
    kind: SideKind
    name: str
    read: ReadNetwork

    @staticmethod
    def of(source: Any, read: ReadNetwork, label: str) -> Side:
        if isinstance(source, Side):
            return source
        if isinstance(source, str | os.PathLike):
            return Side(Path(source), _kind_of_path(Path(source)), str(source), read)
        if isinstance(source, Network):
            return Side(source, "network", label, read)
        if isinstance(source, GatedBlock):
            from netident.formats.onnx.gated import gated_to_onnx

            return Side(gated_to_onnx(source), "onnx", label, read)
        if _is_instance(source, "torch.nn", "Module"):
            return Side(source, "module", label, read)
        if _is_instance(source, "onnx", "ModelProto"):
            return Side(source, "onnx", label, read)
        if isinstance(source, Mapping) and arrays_in(source):
            return Side(source, "state", label, read)
        raise InputError(
            f"Expected a Network, the path of a model file or folder, or a torch module, not a "
            f"{type(source).__name__}. Read scikit-learn models with netident.from_sklearn."
        )

    @property
    def path(self) -> Path | None:
        return self.source if isinstance(self.source, Path) else None

    @cached_property
    def is_more_than_a_chain(self) -> bool:
        """Whether these are tensors that cannot be taken for a network."""
        if self.kind not in ("folder", "weights"):
            return self.kind == "state"
        with open_tensors(self.source) as tensors:
            return is_more_than_a_chain(tensors)

    @property
    def is_quantised(self) -> bool:
        if self.kind == "onnx":
            from netident.formats.onnx.whole.model import is_quantised

            return is_quantised(self.source)
        if self.kind == "module":
            return any(".quantized." in type(x).__module__ for x in self.source.modules())
        return self.kind == "network" and self.source.is_quantised

    @cached_property
    def network(self) -> Network:
        """Of anything but a module, which needs to be told its input's shape."""
        if self.kind == "network":
            return self.source
        if self.path is None:
            from netident.formats.onnx.reader import read_onnx_model

            with reading(Path(self.name)):
                return read_onnx_model(self.source, Path(self.name), self.source.ByteSize(), None)
        return self.read(self.path)

    def module_as_network(self, example: Any, other: Network | None) -> Network:
        """
        Args:
            other: The other side, which gives the shape of a sample if there is no example.
        """
        from netident.formats.live.torch_reader import read_module

        weights = sum(x.numel() for x in self.source.parameters())
        shape, batches = None, {min(_LARGE_BATCH, 1 + _CHECKED_PRODUCTS // (1 + weights))}
        if example is not None:
            array = as_numpy(self._only_argument(example))
            shape = array.shape[array.ndim > 1 :]
            batches.add(array.size // int(np.prod(shape)))
        elif other is not None:
            ports = other.signature.inputs if other.signature else ()
            sizes: Any = ports[0].shape[1:] if len(ports) == 1 else ()
            is_fixed = all(isinstance(n, int) for n in sizes) and np.prod(sizes) == other.n_inputs
            shape = sizes if sizes and is_fixed else (other.n_inputs,)
        return read_module(self.source, shape, batches)

    def _only_argument(self, example: Any) -> Any:
        """`from_torch` passes one tensor of real numbers, as the first argument, and no options."""
        later: list[str] = []
        with suppress(ValueError):  # TorchScript has no signature.
            later = list(inspect.signature(self.source.forward).parameters)[1:]
        if isinstance(example, Mapping) and example.keys().isdisjoint(later):
            example = tuple(example.values())
        if isinstance(example, tuple) and len(example) == 1:
            example = example[0]
        if not is_array(example) or as_numpy(example).dtype.kind in "biu":
            raise InputError(f"The example for {self.name} is not one tensor of real numbers.")
        return example

    def model(self, example: Any, like: Sequence[InputPort], *, deployed: bool = False) -> Model:
        """
        Args:
            like: The other side's inputs, for a module that has no example.
            deployed: Whether it is to run with its runtime's default optimisations.
        """
        if self.kind == "onnx":
            from netident.formats.onnx.whole import OnnxModel

            return OnnxModel(self.source, name=self.name, deployed=deployed)
        if self.kind == "module":
            from netident.formats.aten.ports import open_module

            return open_module(self.source, example=example, like=like, name=self.name)
        if self.kind == "folder" and self.is_more_than_a_chain:
            from netident.formats.pretrained.loading import open_pretrained

            return open_pretrained(self.source, example=example, like=like)
        from netident.model.dense import DenseModel

        try:
            return DenseModel(self.network, name=self.name, deployed=deployed)
        except InputError as error:
            raise with_advice(self, error) from error

    def tensors(self) -> Opener:
        if self.kind in ("folder", "weights"):
            return partial(open_tensors, self.source.absolute())
        if self.kind in ("module", "state"):
            nested = self.source.state_dict() if self.kind == "module" else self.source
            state = {".".join(map(str, place)): x for place, x in arrays_in(nested).items()}
            entries = {
                k: LazyTensor(tuple(x.shape), partial(as_numpy, x)) for k, x in state.items()
            }
        else:
            entries = {x.name: LazyTensor(x.shape, x.read) for x in self.model(None, ()).weights}
        return lambda: nullcontext(Checkpoint(Path(self.name), entries))


def with_advice(side: Side, error: InputError, verb: str = "compare") -> InputError:
    """A Keras model that is no dense network can still be used, by way of ONNX."""
    is_keras = side.path is not None and side.path.suffix.lower() in (".h5", ".hdf5", ".keras")
    if not is_keras or "ONNX" in str(error) or "damaged" in str(error) or "--act" in str(error):
        return error
    return InputError(
        f"{error} To {verb} a Keras model that is more than dense layers, export it to ONNX: "
        'model.export("model.onnx", format="onnx").'
    )


def _kind_of_path(path: Path) -> SideKind:
    if path.is_dir():
        return "folder" if read_config(path / "config.json") else "weights"
    with reading(path):
        if not path.exists() and _HUB_NAME.fullmatch(str(path)) and not path.parent.exists():
            raise InputError(
                "there is no such file or folder. netident downloads nothing: for a model on "
                f"Hugging Face, first run `hf download {path} --local-dir {path.name}`."
            )
        first_bytes(path)
    suffix = path.suffix.lower()
    return "onnx" if suffix == ".onnx" else "weights" if suffix in SUFFIXES else "file"


def _is_instance(source: Any, module: str, name: str) -> bool:
    """Without importing the library: whoever holds such an object has done so."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], name))
