"""Writing a reduced network: its type, and the bound that rounding to that type leaves."""

from pathlib import Path
from typing import Any, NamedTuple

from netident import formats
from netident.arrays import generator
from netident.cli.report import Report
from netident.cli.writing import Writer, check_dtype
from netident.errors import InputError
from netident.files import atomic_path
from netident.formats.offsets import has_folded_offset
from netident.formats.precision import fits_float32, rounded
from netident.network import FLOAT32, Network
from netident.structure import Reduction
from netident.structure.reducing.gaps import storage_bound
from netident.structure.reducing.reduction import check_against, describe_bound


class Storing(NamedTuple):
    """The options that decide in which type a network is written."""

    dtype: str | None
    exact: bool
    atol: float | None

    def of(self, result: Reduction) -> tuple[Network, float]:
        """The network to write, and its bound. A float32 model stays one where that is allowed."""
        check_dtype(result.network, self.dtype)
        if (narrow := self._in_float32(result)) is not None:
            if self.atol is None or narrow[1] <= self.atol:
                return narrow
            if self.dtype is not None:
                raise InputError(
                    f"In float32 the proved bound is {narrow[1]:.2e}, above --atol. "
                    "Leave out --dtype."
                )
        return result.network, result.bound

    def spare_atol(self, result: Reduction) -> float | None:
        """A smaller `atol` that leaves room for rounding the result, if this one left none."""
        if self.atol is None or (narrow := self._in_float32(result)) is None:
            return None
        spare = self.atol - 2 * (narrow[1] - result.bound)  # Other steps round by about as much.
        return spare if narrow[1] > self.atol and spare > 0 else None

    def _in_float32(self, result: Reduction) -> tuple[Network, float] | None:
        original = result.original
        is_narrow = original.precision.relative >= FLOAT32.relative and fits_float32(original)
        stays = is_narrow and not self.exact and not has_folded_offset(original)
        if self.dtype != "float32" and not (self.dtype is None and stays):
            return None
        stored = rounded(result.network, "float32")
        return stored, result.bound + storage_bound(result.network, stored, result.box)


def write_network(
    result: Reduction, output: Path, storing: Storing, seed: int, text: str, data: dict[str, Any]
) -> Report:
    def write(path: Path) -> None:
        nonlocal text
        stored, bound = storing.of(result)
        with atomic_path(path) as scratch:
            formats.save(stored, scratch, dtype=storing.dtype)
            written = formats.load(scratch)
            observed = check_against(result.original, written, bound, result.box, generator(seed))
        data["file_bound"] = bound
        if bound != result.bound:
            rounding = describe_bound(bound, observed, result.box)
            text += f"\nThe file's weights are rounded to float32. {rounding}"

    files, note = Writer(), ", after reading it back and checking it against the original"
    if not files.file(output, write, note):
        data["output"] = None
        files.rescue(output, result.network)
    return files.report(text, data)
