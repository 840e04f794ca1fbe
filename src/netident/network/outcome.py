"""The record that `recover` and `fit` return."""

from dataclasses import dataclass
from enum import StrEnum
from numbers import Real
from typing import NamedTuple

from netident.answers import truth
from netident.arrays import Bools, Floats
from netident.display import Drawable
from netident.errors import InputError
from netident.network.gated import GatedBlock
from netident.network.network import Network

IDENTIFIED_TO = 1e-3
"""The most by which an identified neuron's weights are off, relative to their length."""


class Status(StrEnum):
    SUCCESS = "success"
    """The network passed a check on data that played no part in finding it."""
    BUDGET_SPENT = "budget_spent"
    """Queries or time ran out."""
    TOO_FEW_ROWS = "too_few_rows"
    """The table cannot determine a network of the size that it calls for."""
    NO_FIT = "no_fit"
    """No network of the kind sought was found to match."""


class QueriedLine(NamedTuple):
    """The first output's `values` at `origin + positions[j] * direction`."""

    origin: Floats
    direction: Floats
    positions: Floats
    values: Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class Recovery(Drawable):
    """A network found from values alone, and how far it was checked.

    Attributes:
        network: The best candidate. Trust it only when `success` is true.
        queries: Input rows evaluated or read, checks included.
        error: The largest output difference in the check, over the outputs' standard
            deviation; infinite when there was no check.
        minimal: True only when no narrower network computes the function of `network`.
        identified: For each hidden layer of `network`, the neurons that the answers pin down:
            the function has a neuron with these incoming weights and this bias, to one part in
            a thousand, up to order, sign and scale. It holds after a failure too.
        tolerance: The caller's, if a success means no more than a match to that error.
        line: The first line that was searched for kinks, if any, for the picture.
    """

    picture = "recovery"

    status: Status
    message: str
    network: Network | GatedBlock
    queries: int
    error: float
    identified: tuple[Bools, ...]
    minimal: bool = False
    tolerance: float | None = None
    line: QueriedLine | None = None

    @property
    def success(self) -> bool:
        return self.status is Status.SUCCESS

    def __bool__(self) -> bool:
        # A search that fails does not show that there is no such network.
        return truth(self.success or None, "Test `result.success`.")

    @property
    def floor(self) -> int:
        """Free parameters over outputs: no method can do with fewer queries."""
        scalings = sum(layer.width for layer in self.network.hidden if layer.activation.homogeneous)
        if isinstance(self.network, GatedBlock):
            scalings += self.network.gate.width
        return -((scalings - self.network.n_parameters) // self.network.n_outputs)

    @property
    def _identified_counts(self) -> str:
        return ", ".join(f"{marks.sum()} of {len(marks)}" for marks in self.identified) or "none"

    def __str__(self) -> str:
        return "\n".join(
            [
                self.message,
                f"network  {self.network}",
                f"neurons  {self._identified_counts} identified",
                f"queries  {self.queries:,} (floor {self.floor:,})",
                f"error    {self.error:.1e}" if self.error < float("inf") else "error    unchecked",
            ]
        )


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `recover` or `fit`. `result` is what a timeout would have returned."""

    def __init__(self, result: Recovery) -> None:
        super().__init__()
        self.result = result


def checked_tolerance(tolerance: float | None) -> float | None:
    if tolerance is None:
        return None
    if not (isinstance(tolerance, Real) and 0 < float(tolerance) < 1):
        raise InputError(
            f"tolerance is a share of the outputs' spread, between 0 and 1, not {tolerance!r}."
        )
    return float(tolerance)
