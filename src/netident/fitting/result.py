"""The record that `fit` returns."""

from dataclasses import dataclass

from netident.arrays import Floats, Ints
from netident.display import Drawable
from netident.network import Network
from netident.network.outcome import Recovery


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit(Recovery, Drawable):
    """A network fitted to a table. `queries` counts its rows, and `error` is on held-out ones.

    Attributes:
        noise: The standard deviation of each output's residuals, in the output's units.
        weight_errors: Standard errors in the shape of each layer's weights; infinite for a
            weight that the rows do not constrain. They mean little unless `success` is true.
        bias_errors: Likewise for each layer's biases.
        undetermined: The names, such as `fc1[7]`, of the neurons that the rows leave open.
        held_out: The indices of the rows that played no part in the fit.
        predictions: The network's outputs on those rows.
        residuals: Their targets minus `predictions`.
    """

    picture = "fit"

    network: Network
    noise: Floats
    weight_errors: tuple[Floats, ...]
    bias_errors: tuple[Floats, ...]
    undetermined: tuple[str, ...]
    held_out: Ints
    predictions: Floats
    residuals: Floats

    def __str__(self) -> str:
        lines = [
            self.message,
            f"network       {self.network}",
            f"identified    {self._identified_counts}",
            f"rows          {self.queries:,} ({len(self.held_out):,} held out)",
            f"residuals     {', '.join(f'{level:.2g}' for level in self.noise)}",
        ]
        if self.error < float("inf"):
            lines.append(f"largest error {self.error:.1e} of the spread, on held-out rows")
        if self.undetermined:
            lines.append(f"undetermined  {', '.join(self.undetermined)}")
        return "\n".join(lines)
