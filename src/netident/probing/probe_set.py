"""The record that `probes` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from netident.arrays import Floats
from netident.display import Drawable, one_line
from netident.errors import InputError
from netident.files import PathLike
from netident.network import Network
from netident.parallel import deadline_after
from netident.probing.designs.clouds import Unreached
from netident.probing.designs.design import Design
from netident.probing.reference import Reference, make_reference
from netident.probing.sensitivity import Sensitivity, sensitivity
from netident.probing.storage import export_rows, read_probe_file, write_probe_file
from netident.scope import Scope, qualified

MAX_OUTPUTS = 1 << 26
"""The most expected values that are held, saved or verified."""
MAX_COORDINATES = 1 << 28
"""The most numbers in `Probes.points`. Larger designs are read in batches."""


class Strength(StrEnum):
    PROVED = "proved"
    """A theorem applies, and its hypotheses were checked on these very points."""
    ALMOST_SURE = "almost_sure"
    """A theorem applies to real random points, for which these floats stand in."""
    LOCAL = "local"
    """No theorem applies. The points show local uniqueness at most."""
    NONE = "none"
    """Floats cannot hold the points, so only the size of the design is known."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Probes(Drawable):
    """Inputs, the outputs expected on them, and what matching those outputs shows.

    Attributes:
        design: The name of the design.
        geometry: The points, in compact form.
        guarantee: In plain words, against which rivals the probes hold and what they assume.
        rival_width: The most neurons of a rival that the guarantee covers; None if it goes by
            architecture, or there is none.
        dtype: The narrowest type that holds every point exactly.
        subject: A description of the network.
        unreached: The neurons with a boundary that no two probes lie across.
        scope: What reading the model left out or assumed.
        network: None for probes read from a file.
        timed_out: Whether time ran out, which left fewer points or the expected values to come.
        stored: The expected values, unless they are left to be computed on first use.
    """

    picture = "probes"

    design: str
    geometry: Design
    guarantee: str
    strength: Strength
    rival_width: int | None = None
    dtype: str = "float64"
    subject: str
    n_outputs: int
    unreached: tuple[Unreached, ...] = ()
    scope: tuple[Scope, ...] = ()
    network: Network | None = None
    timed_out: bool = False
    stored: Reference | None = None

    @property
    def size(self) -> int:
        """The number of points. Unlike `len`, it may pass 2**63."""
        return self.geometry.size

    def __len__(self) -> int:
        return self.size

    @property
    def n_inputs(self) -> int:
        return self.geometry.n_inputs

    def batches(self) -> Iterator[Floats]:
        """The points in order, a few megabytes at a time."""
        return self.geometry.batches()

    @cached_property
    def points(self) -> Floats:
        """All points, of shape (size, n_inputs)."""
        if self.size * self.n_inputs > MAX_COORDINATES:
            raise InputError(
                f"{self.size:,} points of {self.n_inputs} inputs are too many to hold at once. "
                "Read them with batches()."
            )
        points = self.geometry.points()
        points.flags.writeable = False
        return points

    def check_size(self) -> None:
        if self.size * self.n_outputs > MAX_OUTPUTS:
            raise InputError(
                f"{self.size:,} probes have more than the {MAX_OUTPUTS:,} outputs that can be "
                "held. Use the default design, or evaluate batches() yourself."
            )

    @cached_property
    def reference(self) -> Reference:
        if self.stored is not None:
            return self.stored
        self.check_size()
        reference = make_reference(self._original(), self.geometry)
        assert reference is not None  # There was no deadline.
        return reference

    @property
    def outputs(self) -> Floats:
        """The expected outputs, of shape (size, n_outputs)."""
        return self.reference.outputs

    def first(self, count: int) -> Probes:
        """The first probes alone, which guarantee nothing."""
        # Expected values that are still to come are then computed for these points only.
        known, stored = self.stored or vars(self).get("reference"), None
        if known is not None:
            outputs, noise, rounded = (rows[:count] for rows in known)
            stored = Reference(
                outputs, noise, outputs if known.rounded is known.outputs else rounded
            )
        geometry = self.geometry.first(count)
        return replace(self, geometry=geometry, stored=stored, strength=Strength.NONE)

    def sensitivity(self, precision: float = 1e-6, *, timeout: float | None = None) -> Sensitivity:
        """How far a weight could move, to first order, while outputs stay within `precision`."""
        return sensitivity(
            self._original(), self.geometry, float(precision), deadline_after(timeout)
        )

    def save(self, path: PathLike) -> None:
        """Write a probe file, which `load_probes` and `verify` read."""
        description = {
            "design": self.design,
            "guarantee": self.guarantee,
            "strength": self.strength,
            "rival_width": self.rival_width,
            "dtype": self.dtype,
            "subject": self.subject,
            "unreached": [neuron._asdict() for neuron in self.unreached],
            "scope": [asdict(scope) for scope in self.scope],
        }
        write_probe_file(path, description, self.geometry, self.reference)

    def export_points(self, path: PathLike) -> None:
        """Write one point a row, as `.npy` or `.csv`."""
        export_rows(path, self.batches(), (self.size, self.n_inputs), "x", self.dtype)

    def export_outputs(self, path: PathLike) -> None:
        """Write one row of expected outputs a point, as `.npy` or `.csv`."""
        export_rows(path, [self.outputs], (self.size, self.n_outputs), "y", "float64")

    def _original(self) -> Network:
        if self.network is None:
            raise InputError("This needs the network, which a probe file does not hold.")
        return self.network

    def __repr__(self) -> str:
        return f"{self.size:,} probes for {self.subject}, design {self.design!r}"

    def __str__(self) -> str:
        return qualified(f"{self!r}.\n{self.guarantee}", self.scope)


def load_probes(path: PathLike) -> Probes:
    """Read a file written by `Probes.save`."""
    return read_probe_file(path, _assemble)


def _assemble(header: Mapping[str, Any], geometry: Design, reference: Reference) -> Probes:
    return Probes(
        design=one_line(str(header["design"])),
        geometry=geometry,
        guarantee=one_line(str(header["guarantee"])),
        strength=Strength(header["strength"]),
        rival_width=None if header["rival_width"] is None else int(header["rival_width"]),
        dtype="float32" if header["dtype"] == "float32" else "float64",
        subject=one_line(str(header["subject"])),
        n_outputs=reference.outputs.shape[1],
        unreached=tuple(Unreached(**neuron) for neuron in header["unreached"]),
        scope=tuple(map(Scope.from_record, header.get("scope", ()))),
        stored=reference,
    )
