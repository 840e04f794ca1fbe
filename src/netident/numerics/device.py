"""Where large products and factorings run: in NumPy, or in torch on one of its devices."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError, import_extra

Array: TypeAlias = Any
"""An array of the device's library."""

Solver: TypeAlias = Callable[[Array], Array]

_WORTH_SENDING = 1 << 16
"""Multiplications. A smaller product is done before it would have arrived."""


class Device:
    """NumPy's array namespace, and the few operations that the array API does not cover."""

    xp: Any = np

    def put(self, array: Floats) -> Array:
        return array

    def get(self, array: Array) -> Floats:
        return array

    def multiply(self, x: Floats, y: Floats) -> Floats:
        """`x @ y`, for arrays that stay on the host."""
        if x.size * y.shape[-1] < _WORTH_SENDING:
            return x @ y
        return self.get(self.put(x) @ self.put(y))

    def apply(self, function: Callable[[Floats], Floats], array: Array) -> Array:
        """Activations are NumPy functions. Their cost is small beside the normal equations'."""
        return self.put(function(self.get(array)))

    def factor(self, matrix: Array, diagonal: Array) -> Solver | None:
        """A solver for the symmetric `matrix + diag(diagonal)`; None unless that is definite."""
        from scipy.linalg import get_blas_funcs, get_lapack_funcs

        shifted = matrix.copy()
        shifted.flat[:: len(shifted) + 1] += diagonal
        # The transpose is the same matrix in Fortran's order, which spares LAPACK a copy.
        lower, failed = get_lapack_funcs("potrf", [shifted])(
            shifted.T, lower=True, overwrite_a=True, clean=False
        )
        solve = get_blas_funcs("trsv", [lower])
        return (
            None if failed else lambda b: solve(lower, solve(lower, b, lower=1), lower=1, trans=1)
        )


class TorchDevice(Device):
    def __init__(self, name: str) -> None:
        self.torch = import_extra("torch", "torch")
        self.xp = import_extra("array_api_compat.torch", "torch")
        self.name = name
        try:
            self.get(self.put(np.zeros(1)))
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise InputError(
                f"torch cannot compute in float64 on the device {name!r}: {error}"
            ) from error

    def put(self, array: Floats) -> Array:
        return self.torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self.name)

    def get(self, array: Array) -> Floats:
        return array.cpu().numpy()

    def factor(self, matrix: Array, diagonal: Array) -> Solver | None:
        shifted = matrix.clone()
        shifted.diagonal().add_(diagonal)
        lower, failed = self.torch.linalg.cholesky_ex(shifted)
        return None if failed else lambda b: self.torch.cholesky_solve(b[:, None], lower)[:, 0]


def open_device(name: str | None) -> Device:
    """None is NumPy. Any name, "cpu" included, is a device of torch."""
    return Device() if name is None else TorchDevice(name)
