"""Reading a PyTorch module from the operators that one run of it dispatches."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from netident.arrays import DEFAULT_SEED
from netident.errors import InputError
from netident.formats.aten.state import evaluating, followed
from netident.formats.failures import NotDenseError
from netident.formats.live.torch_arrays import numpy_type
from netident.formats.live.torch_batches import BATCH, OwnCode
from netident.formats.live.torch_check import check_against
from netident.formats.live.torch_tracing import DenseTracing
from netident.formats.tracing import Tracer
from netident.network import Network
from netident.network.storage import PRECISIONS
from netident.scope import Scope

_CHECKED_SIZES = np.geomspace(0.1, 30, 8)
"""Of the samples in the check: from where activations are nearly linear to where they saturate."""
_MOST_PRODUCTS, _MOST_VALUES = 1 << 34, 1 << 24
"""In one batch of the check: about half a second, and a few hundred megabytes."""
_SEAMLESS = 34
"""Beyond this, softplus rounds to the identity in float64. In float32 it does from 15 on."""


def read_module(module: Any, input_shape: Any, batches: Iterable[int] = ()) -> Network:
    """`batches` are further sizes of batch at which the module must be the same network."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise InputError("TorchScript can branch unseen. Pass the module that it was made from.")
    tensors = [x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()]
    if any(x.is_meta or torch.nn.parameter.is_lazy(x) for x in tensors):
        raise InputError("The module has no weights yet: they are lazy, or on the meta device.")
    shapes, rng = _input_shapes(module, input_shape), np.random.default_rng(DEFAULT_SEED)
    like = tensors[0] if tensors else torch.zeros(1)
    if (dtype := numpy_type(like.dtype).name) not in PRECISIONS:
        raise InputError(f"The module is quantised to {dtype}. Convert it with module.float().")
    tracer = Tracer([[BATCH, *x] for x in shapes], [[0]] * len(shapes), [dtype] * len(shapes))

    def draw(sizes: np.ndarray) -> list[Any]:
        arrays = ((rng.normal(size=(*shape[::-1], len(sizes))) * sizes).T for shape in shapes)
        return [torch.tensor(x.copy(), dtype=like.dtype, device=like.device) for x in arrays]

    inputs = draw(np.ones(BATCH))
    code = OwnCode()
    tracing = DenseTracing(tracer, inputs, code)
    with evaluating(module), followed(module, tracing.modules):
        try:
            result = tracing.run(module, inputs)
            if tracing.refusal is not None:
                raise tracing.refusal
            outputs = result if isinstance(result, tuple | list) else [result]
            if not all(isinstance(x, torch.Tensor) and tracing.is_computed(x) for x in outputs):
                raise InputError("The module must return tensors that are made from its input.")
            network = tracer.finish([tracing.read(output) for output in outputs])
            most, wanted = _largest_batch(network), code.batch_sizes()
            sizes = sorted({min(size, most) for size in wanted})
            check_against(module, network, draw(_CHECKED_SIZES), sizes, modes=code.has_run)
            for batch in batches:
                check_against(module, network, draw(np.ones(batch)))
        except InputError:
            raise
        except Exception as error:
            raise tracing.refusal or NotDenseError(
                f"{tracing.where} cannot be followed on inputs of shape "
                f"{list(map(tuple, shapes))}: {error}. Give input_shape, the shape of one sample."
            ) from error
    name, scope = type(module).__name__, []
    if code.may_branch_unseen or (code.branches and sizes != wanted):
        part = f"its path for {len(sizes)} sizes of batch up to {max(sizes):,}"
        scope.append(Scope(name, part, ("other sizes, which its code may tell apart",)))
    if dtype == "float64" and tracing.operators.softplus_threshold < _SEAMLESS:
        switch = f"its switch to the identity beyond {tracing.operators.softplus_threshold:g}"
        scope.append(Scope(name, "the smooth softplus", (switch,)))
    return replace(network, scope=tuple(scope)) if scope else network


def _largest_batch(network: Network) -> int:
    values = network.n_inputs + sum(layer.width for layer in network.layers)
    return max(1, min(_MOST_PRODUCTS // network.n_parameters, _MOST_VALUES // values))


def _input_shapes(module: Any, input_shape: Any) -> Sequence[Sequence[int]]:
    if input_shape is not None:
        return input_shape if isinstance(input_shape[0], Sequence) else [input_shape]
    first = next((x for x in module.modules() if isinstance(x, torch.nn.Linear)), None)
    if first is None:
        raise InputError("Give input_shape, the shape of one sample.")
    return [[first.in_features]]
