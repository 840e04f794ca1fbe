"""How a runtime's 32-bit sum of 8-bit products and a bias can miss the real number that a file
states. It reads the bias in steps of the two scales' product, whatever the bias's own scale, and
the sum wraps around. onnxruntime's quantiser writes files that do each.
"""

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats

END = 2.0**31
"""Of int32."""
WIDEST_SPAN = 255
"""Between an 8-bit level and its zero point."""
_OF_THE_BIAS, _OF_A_STEP = 2.0**-20, 2.0**-14
"""Smaller errors are float32's own, or fit in the room that is left for near ties. The step is
that of the coarsest channel, so a channel with next to no weights and bias does not count."""


class IntegerSum(NamedTuple):
    """Each attribute is one number, or has one for each channel.

    Attributes:
        step: The real value of a sum of one.
        reach: The largest real value of the products alone.
        levels: Of the bias.
        bias: Its real value.
    """

    step: Floats
    reach: Floats
    levels: Floats
    bias: Floats

    @property
    def error(self) -> Floats:
        step, reach, levels, bias = self
        may_wrap = np.abs(levels) * step + reach >= END * step
        error = np.where(may_wrap, np.abs(bias) + reach + END * step, np.abs(bias - levels * step))
        return error * (error > _OF_THE_BIAS * np.abs(bias) + _OF_A_STEP * step.max())


def reach_of(weights: Floats, axis: int, input_step: float) -> Floats:
    """For real weights whose channels run along `axis`."""
    by_channel = np.moveaxis(np.abs(weights), axis, 0).reshape(weights.shape[axis], -1)
    return WIDEST_SPAN * input_step * by_channel.sum(axis=1)
