"""Choosing a reader or a writer by a file's name. Each imports its library only when chosen."""

from collections.abc import Callable, Sequence
from pathlib import Path

from netident.activations import ActivationLike
from netident.errors import InputError
from netident.files import PathLike, atomic_path, check_destination
from netident.formats import native, nnet
from netident.formats.checkpoint import tensors
from netident.formats.checkpoint.chain import read_chain
from netident.formats.checkpoint.folder import refuse_adapter
from netident.formats.failures import first_bytes, reading
from netident.formats.precision import DTYPES, rounded
from netident.network import Network
from netident.network.gated import GatedBlock
from netident.parallel import Progress, silent

KERAS_SUFFIXES = (".h5", ".hdf5", ".keras")
READABLE = (".onnx", *KERAS_SUFFIXES, ".nnet", *tensors.SUFFIXES)


def load(
    path: PathLike,
    *,
    activation: ActivationLike | Sequence[ActivationLike] | None = None,
    layers: str | Sequence[str] | None = None,
    raw: bool = False,
    until: str | None = None,
    progress: Progress = silent,
) -> Network:
    """Read a network from an ONNX, Keras, safetensors, PyTorch, npz or .nnet file.

    Each option concerns one kind of file and is not used for the others, so that one set of
    options can serve two files that are being compared.

    Args:
        activation: For files of weights only: one for all hidden layers, or one for each.
        layers: For files of weights only: a block's name, or layer names in order.
        raw: For .nnet: leave out the header's clipping and normalisation.
        until: For ONNX and Keras: the tensor, node or layer to take as the output.
        progress: For files of weights only: is told what had to be assumed.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    with reading(path):
        if path.is_dir() or suffix in tensors.SUFFIXES:
            with tensors.open_tensors(path) as stored:
                if stored.description is not None:
                    return native.read_native(stored.description, stored)
                if stored.path.name in tensors.IN_A_FOLDER:
                    refuse_adapter(stored.path.parent)
                return read_chain(stored, activation, layers, progress)
        first_bytes(path)
        if suffix == ".onnx":
            from netident.formats.onnx.reader import read_onnx

            return read_onnx(path, until)
        if suffix in KERAS_SUFFIXES:
            from netident.formats.keras.reader import read_keras

            return read_keras(path, activation, layers, until, progress)
        if suffix == ".nnet":
            return nnet.read_nnet(path, raw)
        if suffix in (".pkl", ".pickle", ".joblib", ".pt2"):
            raise InputError(
                "opening this kind of file can run code. If you trust it, load it in Python and "
                "call netident.from_sklearn or netident.from_torch."
            )
        raise InputError(f"the name of a model file ends in one of {', '.join(READABLE)}.")


def _write_onnx(network: Network, path: Path, dtype: str | None) -> None:
    from netident.formats.onnx.writer import write_onnx

    write_onnx(network, path, dtype)


_WRITERS: dict[str, Callable[[Network, Path, str | None], None]] = {
    ".onnx": _write_onnx,
    ".safetensors": native.write_safetensors,
    ".npz": native.write_npz,
    ".nnet": nnet.write_nnet,
}
WRITABLE = tuple(_WRITERS)


def check_model_path(path: PathLike | None) -> None:
    """Fail before a long job, not after it, if no network could be written to `path`."""
    if path is not None and check_destination(path).suffix.lower() not in _WRITERS:
        raise InputError(f"Cannot write {path}: name a file ending in {', '.join(_WRITERS)}.")


def save(network: Network | GatedBlock, path: PathLike, *, dtype: str | None = None) -> None:
    """Write a network as .onnx, .safetensors, .npz or .nnet, by default with every weight exact.

    A gated block can be written as .onnx only.

    Args:
        dtype: "float32" rounds the weights, for deployment. In ONNX, either it or "float64" is
            then the type of the inputs and outputs too.
    """
    if not isinstance(network, Network | GatedBlock):
        raise InputError(f"save takes a Network and then a path, not a {type(network).__name__}.")
    if isinstance(network, Network):
        network.require_unquantised("save or convert")
    if dtype not in (None, *DTYPES):
        raise InputError(f"The dtype is {' or '.join(map(repr, DTYPES))}, not {dtype!r}.")
    check_model_path(path)
    if isinstance(network, GatedBlock) and Path(path).suffix.lower() != ".onnx":
        raise InputError(f"A gated block can only be written as .onnx, not as {path}.")
    with atomic_path(path) as scratch:
        if isinstance(network, GatedBlock):
            from netident.formats.onnx.gated import gated_to_onnx

            scratch.write_bytes(gated_to_onnx(network, dtype).SerializeToString())
        else:
            _WRITERS[scratch.suffix.lower()](rounded(network, dtype), scratch, dtype)
