"""What a front end offers: a whole model's ports, its program, and a run as it is deployed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from netident.model.program import Program
from netident.model.weights import Weight

Tensors: TypeAlias = Mapping[str, np.ndarray]
AS_GOOD_AS_INFINITE = 1e30
"""Where models mean an infinity they often write the largest float32 or bfloat16, or near it."""


@dataclass(frozen=True)
class FreeAxis:
    """An axis that takes many sizes. Axes of one model with the same name have the same size.

    A size at which `lower` raises is left out of the verdict, so this may be a guess.

    Attributes:
        usual: A size that is known to work, such as the example's.
        most: The largest size, if it is known.
    """

    name: str
    usual: int | None = None
    most: int | None = None


@dataclass(frozen=True)
class InputPort:
    """One input tensor.

    Attributes:
        dtype: A NumPy name such as "float32" or "int64", or "bfloat16".
        values: For whole numbers, the least and the greatest. If None, they are worked out from
            the tables that the input indexes, and an input that indexes none is a mask.
        is_right_padded: Whether it is a mask that the model reduces to lengths.
    """

    name: str
    shape: tuple[int | FreeAxis, ...]
    dtype: str
    values: tuple[int, int] | None = None
    is_right_padded: bool = False


class Model(Protocol):
    """A whole model. Its outputs are named by what `lower` and `run` return."""

    @property
    def name(self) -> str:
        """For messages: a path, or a class."""

    @property
    def inputs(self) -> Sequence[InputPort]: ...

    @property
    def weights(self) -> Sequence[Weight]:
        """Every stored tensor of real numbers, whether or not a given program reads it."""

    @property
    def settings(self) -> Mapping[str, object]:
        """Plain values that are not tensors, such as the keys of a configuration."""

    @property
    def thresholds(self) -> Mapping[str, int]:
        """Lengths beyond which a rule sets in, such as a sliding window.

        Each key spells out its rule in full, as "sliding_window=4096" does: a rule that both
        models list counts as shown equal, and any other has to be exercised.
        """

    def lower(self, inputs: Tensors) -> Program:
        """The program for inputs of these shapes. Where their values steer it, it has guards.

        Raises:
            InputError: If the model does not take these inputs.
        """

    def run(self, inputs: Tensors) -> Tensors:
        """The outputs in the model's own runtime and types, under the names that `lower` gives.

        Raises:
            InputError: If the model does not take these inputs.
        """
