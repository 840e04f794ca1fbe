"""Where the large matrix products run."""

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError, import_extra
from netident.model.kernels import Multiply

_WORTH_SENDING = 1 << 16
"""Multiplications. A smaller product is done before it would have arrived."""


def multiply_on(device: str | None) -> Multiply:
    """None is NumPy. Any name, "cpu" included, is a device of torch."""
    if device is None:
        return np.matmul
    torch = import_extra("torch", "torch")

    def send(x: Floats, y: Floats) -> Floats:
        left, right = (
            torch.from_numpy(np.require(each, requirements=["C", "W"])) for each in (x, y)
        )
        return (left.to(device) @ right.to(device)).cpu().numpy()

    try:
        send(np.ones((1, 1)), np.ones((1, 1)))
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(
            f"torch cannot compute in float64 on the device {device!r}: {error}"
        ) from error
    return lambda x, y: send(x, y) if x.size * y.shape[-1] >= _WORTH_SENDING else x @ y
