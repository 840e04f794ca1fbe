"""Checking a traced network against its module, on fresh inputs in a batch of another size.

The module's operators are repeated in float64, so the network is held to about ten digits even
where the module computes with three.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from netident.activations import Activation
from netident.arrays import Floats
from netident.errors import InputError
from netident.formats.failures import OtherPathError
from netident.formats.live.torch_shadow import ShadowMode, is_view, tensors_in, written_by
from netident.network import Network
from netident.network.intervals import forward_error

_CANCELLED = 2.0**-40
"""Of the largest value met: room for float64 sums that cancel inside a folded layer."""
_SPREAD = 8
"""How much worse than a run of the module another may round, by taking other kernels."""
_ATEN = torch.ops.aten


class _InFloat64(ShadowMode):
    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.largest = 0.0
        for tensor in inputs:
            self.store(tensor, self.twin_of_constant(tensor))

    def twin_of_constant(self, tensor: Any) -> Any:
        return tensor.detach().to_dense().to("cpu", torch.float64)

    def twin_of_activation(self, x: Any, activation: Activation) -> Any:
        return torch.as_tensor(activation.value(self.twin(x).numpy()))

    def follow(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        with self:
            if (result := operator.decompose(*arguments, **keywords)) is not NotImplemented:
                return result
        targets = written_by(operator, arguments, keywords)
        for target in targets:
            self.adopt(target, keep=True)
        result = operator(*arguments, **keywords)
        if targets or not is_view(result, arguments):
            given, options = tree_map(self._widened, (arguments, keywords))
            twin = tensors_in(_repeat(operator, given, options))[0]
            self.store(tensors_in(result)[0], twin)
            self.largest = np.abs(twin.numpy()).max(initial=self.largest)
        return result

    def _widened(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self.twin(item)
        if isinstance(item, torch.device):
            return torch.device("cpu")
        return torch.float64 if isinstance(item, torch.dtype) else item


def _repeat(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    kind = operator.overloadpacket
    if kind is _ATEN.softplus:  # Without its switch to the identity, like the network.
        x, beta = (*arguments, 1.0)[:2]
        return torch.logaddexp(x * beta, torch.zeros_like(x)) / beta
    if kind in (_ATEN.cudnn_batch_norm, _ATEN.miopen_batch_norm):
        return _ATEN.native_batch_norm(*arguments)
    if kind in (_ATEN._softmax, _ATEN._log_softmax):  # Only a GPU widens float16 on the way.
        return operator(*arguments[:2], False)
    return operator(*arguments, **keywords)


def _run_on(module: Any, inputs: list[Any], count: int, mode: Callable[[], Any]) -> Floats | None:
    """Its outputs on `count` rows, which repeat the inputs'. None if it does not run that way."""
    with mode():
        rows = torch.arange(count) % len(inputs[0])
        given = [x[rows].requires_grad_(torch.is_grad_enabled()).clone() for x in inputs]
        try:
            outputs = tensors_in(module(*given))
        except Exception:  # The user's own code may object in any way.
            return None
    flat = [x.detach().to("cpu", torch.float64).flatten().numpy() for x in outputs]
    if any(len(x) % count for x in flat):
        return np.zeros((count, 0))
    return np.hstack([x.reshape(count, -1) for x in flat])


def _check_other_calls(
    module: Any,
    inputs: list[Any],
    plain: Floats,
    allowed: Floats,
    sizes: Iterable[int],
    modes: bool,
) -> None:
    """`plain` are the outputs on `inputs`, and `allowed` is how far rounding may move them."""
    calls = [(f"in a batch of {count:,}", count, torch.no_grad) for count in (1, *sizes)]
    if modes:
        calls.append(("while gradients are on", len(plain), torch.enable_grad))
        calls.append(("in inference mode", len(plain), torch.inference_mode))
    for when, count, mode in calls:
        found, rows = _run_on(module, inputs, count, mode), np.arange(count) % len(plain)
        if found is None or (count == 1 and found.shape[1] != plain.shape[1]):
            continue
        if found.shape[1] != plain.shape[1] or (np.abs(found - plain[rows]) > allowed).any():
            raise OtherPathError(
                f"The module gives a sample other values {when}, so it is no single network. "
                "Take out what depends on the size of the batch, or on the mode of gradients.",
                count if mode is torch.no_grad else None,
            )


def check_against(
    module: Any,
    network: Network,
    inputs: list[Any],
    sizes: Iterable[int] = (),
    *,
    modes: bool = False,
) -> None:
    """Fail if the module's path depends on the batch, on earlier calls, or on being followed.

    Args:
        sizes: Of other batches, in which the module must give the same values but for rounding.
        modes: Whether to ask the same with gradients on, and in inference mode.
    """

    def rows(tensors: Any) -> Floats:
        flat = [x.detach().to("cpu", torch.float64).flatten() for x in tensors_in(tensors)]
        if sum(map(len, flat)) % len(inputs[0]):
            raise InputError("The module's outputs depend on the size of the batch.")
        return np.hstack([x.reshape(len(inputs[0]), -1).numpy() for x in flat])

    points = rows(inputs)
    plain = rows(module(*(x.clone() for x in inputs)))
    wide = _InFloat64(inputs)
    outputs = tensors_in(wide.run(module, inputs))
    followed, ideal = rows(outputs), rows([wide.twin(x) for x in outputs])
    with np.errstate(all="ignore"):
        ours = network(points)
        if plain.shape == ideal.shape == ours.shape:
            noise = 2 * forward_error(network, points) + _CANCELLED * wide.largest
            # Where the module's own type overflows, a run of it shows nothing.
            finite = np.isfinite(followed)
            rounding = np.abs(followed - ideal).max(axis=0, where=finite, initial=0)
            same_path = (np.abs(plain - followed) <= _SPREAD * rounding + noise) | ~finite
            if same_path.all() and (np.abs(ours - ideal) <= noise).all():
                own = torch.finfo(inputs[0].dtype).eps * wide.largest
                _check_other_calls(module, inputs, plain, _SPREAD * (rounding + own), sizes, modes)
                return
    raise InputError(
        "The module gives other values on a second run than the traced network does. It may keep "
        "state, draw random numbers, or depend on the size of the batch."
    )
