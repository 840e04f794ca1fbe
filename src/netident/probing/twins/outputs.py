"""Standing in for a network with many outputs by one with few.

Outputs that read h values span at most h + 1 dimensions. The others are fixed combinations of that
many, so a twin for those few is a twin for all, and weights that they pin down are pinned down.
"""

from dataclasses import dataclass, replace

import numpy as np

from netident.activations import IDENTITY
from netident.arrays import Floats
from netident.network import Network
from netident.network.parameters import rows_of, with_rows

_FEW_OUTPUTS = 32
"""Up to here the search is quick as it is."""


@dataclass(frozen=True, eq=False)
class SpanningOutputs:
    """`reduced` gives some of the sums of the last layer of `original`; `mixing` gives the rest."""

    original: Network
    reduced: Network
    mixing: Floats

    @property
    def is_faithful(self) -> bool:
        """Whether the outputs of `original` show its sums, and so determine what `reduced` does."""
        return self.original.head is None and self.original.output.activation.is_identity

    def expand(self, twin: Network, points: Floats) -> Network:
        """The twin of `original` that a twin of `reduced` stands for."""
        last, (_, values) = twin.output, twin.trace(points)
        read = np.column_stack([*(values[source] for source in last.weights), np.ones(len(points))])
        rows = self.mixing @ rows_of(last)
        # Mixing rounds. What it moved is put back, but only along directions the points show well.
        wanted = self.original.trace(points)[0][-1]
        rows += np.linalg.lstsq(read, wanted - read @ rows.T, rcond=1e-6)[0].T
        output = with_rows(replace(last, activation=self.original.output.activation), rows)
        return replace(self.original, layers=(*twin.hidden, output))


def spanning_outputs(network: Network) -> SpanningOutputs | None:
    """None unless that leaves out most of many outputs."""
    rows = rows_of(network.output)
    if len(rows) <= max(_FEW_OUTPUTS, 2 * rows.shape[1]):
        return None
    from scipy.linalg import qr

    chosen = np.sort(qr(rows.T, mode="r", pivoting=True)[1][: rows.shape[1]])
    output = with_rows(replace(network.output, activation=IDENTITY), rows[chosen])
    reduced = Network(network.n_inputs, (*network.hidden, output))
    return SpanningOutputs(network, reduced, np.linalg.lstsq(rows[chosen].T, rows.T)[0].T)
