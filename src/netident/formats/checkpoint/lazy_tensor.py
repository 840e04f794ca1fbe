"""A tensor whose shape is known before it is read."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
