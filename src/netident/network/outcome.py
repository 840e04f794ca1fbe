"""The record that `recover` and `fit` return."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from netident.arrays import Floats
from netident.display import Drawable
from netident.network.network import Network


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
        line: The first line that was searched for kinks, if any, for the picture.
    """

    picture = "recovery"

    status: Status
    message: str
    network: Network
    queries: int
    error: float
    minimal: bool = False
    line: QueriedLine | None = None

    @property
    def success(self) -> bool:
        return self.status is Status.SUCCESS

    @property
    def floor(self) -> int:
        """Free parameters over outputs: no method can do with fewer queries."""
        scalings = sum(layer.width for layer in self.network.hidden if layer.activation.homogeneous)
        return -((scalings - self.network.n_parameters) // self.network.n_outputs)

    def __str__(self) -> str:
        return "\n".join(
            [
                self.message,
                f"network  {self.network}",
                f"queries  {self.queries:,} (floor {self.floor:,})",
                f"error    {self.error:.1e}" if self.error < float("inf") else "error    unchecked",
            ]
        )
