"""Probe files, and plain exports for test rigs in other languages."""

import json
import math
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from netident.arrays import Floats, row_batches
from netident.errors import InputError
from netident.files import PathLike, atomic_path, check_destination
from netident.parsing import parsing_syntax
from netident.probing.designs.design import Clouds, Design, LazyRows, Lines, Part
from netident.probing.designs.shifted import ShiftedRows
from netident.probing.reference import Reference

Loaded = TypeVar("Loaded")

FORMAT, VERSIONS = "netident-probes", (1, 2)
_MAX_DENSE_ORIGINS = 1 << 20
"""Numbers. Up to here origins are written out in full, which version 1 can hold."""
MAX_FILE_BYTES = 1 << 31
"""The most that the arrays of a probe file may take once unpacked."""
_MAX_HEADER_BYTES = 1 << 26
"""JSON is parsed whole. A header lists at most every neuron and tensor by name."""
MAX_EXPORTED = 1 << 32
"""32 GB in float64. Some designs have more points than any disk holds."""
EXPORT_SUFFIXES = (".npy", ".csv")
_ARRAYS = {
    "lines": ("origins", "directions", "offsets"),
    "shifted lines": ("origins", "directions", "offsets", "shifts"),
    "clouds": ("lows", "highs"),
}


def check_probe_path(path: PathLike) -> None:
    if check_destination(path).suffix.lower() in EXPORT_SUFFIXES:
        raise InputError(
            f"{path} would be a probe file under a table's name. Name it like model.probes, or "
            "export a table with --points or export_points."
        )


def check_export_path(path: PathLike) -> None:
    if check_destination(path).suffix.lower() not in EXPORT_SUFFIXES:
        raise InputError(f"Cannot export to {path}: name a file ending in .npy or .csv.")


def write_probe_file(
    path: PathLike, description: Mapping[str, Any], geometry: Design, reference: Reference
) -> None:
    check_probe_path(path)
    header: dict[str, Any] = {"format": FORMAT, "version": 1, **description}
    outputs, noise, rounded = reference
    arrays: dict[str, LazyRows] = {"outputs": outputs, "noise": noise}
    if rounded is not outputs:
        arrays["rounded"] = rounded
    header["parts"] = []
    for index, part in enumerate(geometry.parts):
        entry, matrices = _describe_part(part)
        header["parts"].append(entry)
        header["version"] = max(header["version"], 2 if entry["kind"] == "shifted lines" else 1)
        names = (f"{name}_{index}" for name in _ARRAYS[entry["kind"]])
        arrays |= dict(zip(names, matrices, strict=True))
    shapes = {name: (len(rows), rows[:1].shape[1]) for name, rows in arrays.items()}
    _check_bytes(path, 8 * sum(map(math.prod, shapes.values())))

    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w", compresslevel=1) as archive:
        archive.writestr(zipfile.ZipInfo("header.json"), json.dumps(header, indent=1))
        for name, rows in arrays.items():
            # The geometry has few bits and many repeats. Outputs do not compress.
            packs = name.startswith(_ARRAYS["lines"]) and math.prod(shapes[name]) <= 1 << 24
            archive.compression = zipfile.ZIP_DEFLATED if packs else zipfile.ZIP_STORED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                batches = (rows[batch] for batch in row_batches(*shapes[name]))
                _write_npy(file, batches, shapes[name], "float64")


def _describe_part(part: Part) -> tuple[dict[str, Any], tuple[LazyRows, ...]]:
    """Its entry in the header, and its matrices in the order of `_ARRAYS`."""
    if isinstance(part, Clouds):
        entry = {"kind": "clouds", "count": part.count, "seed": str(part.seed)}
        return entry, (part.lows, part.highs)
    lines = part if isinstance(part, Lines) else part.whole()
    origins, rest = lines.origins, (lines.directions, lines.offsets)
    if isinstance(origins, ShiftedRows) and math.prod(origins.shape) > _MAX_DENSE_ORIGINS:
        shifts = np.column_stack([origins.rows, origins.axes, origins.shifts])
        return {"kind": "shifted lines", "count": len(origins)}, (origins.base[None], *rest, shifts)
    return {"kind": "lines"}, (np.asarray(origins), *rest)


def read_probe_file(
    path: PathLike, assemble: Callable[[Mapping[str, Any], Design, Reference], Loaded]
) -> Loaded:
    """`assemble` gets the header, and any error of its own counts as damage to the file."""
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            _check_bytes(path, sum(member.file_size for member in archive.infolist()))
            with archive.open("header.json") as file:
                header = json.loads(file.read(_MAX_HEADER_BYTES))
            if header["format"] != FORMAT:
                raise ValueError("it has another format")
            if header["version"] not in VERSIONS:
                raise InputError(
                    f"{path} has version {header['version']!r} of the probe format, and this "
                    f"netident reads 1 and 2. Upgrade it, or build the probes again."
                )
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            arrays = {name.removesuffix(".npy"): _read_npy(archive, name) for name in names}
        return assemble(header, *_contents(header, arrays))
    except (InputError, PermissionError, MemoryError):
        raise
    except Exception as error:  # Each codec and header parser has exceptions of its own.
        raise InputError(
            f"{path} is not a probe file, or is damaged ({error}). "
            "Make one with: netident probes MODEL -o model.probes"
        ) from error


def _check_bytes(path: PathLike, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} takes {size:,} bytes unpacked, past the limit of {MAX_FILE_BYTES:,}. "
            "Use a smaller design."
        )


@parsing_syntax()
def _read_npy(archive: zipfile.ZipFile, name: str) -> Floats:
    with archive.open(name) as file:
        np.lib.format.read_magic(file)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
        if by_column or dtype != "<f8" or len(shape) != 2:
            raise ValueError(f"{name} is not a float64 matrix")
        array = np.frombuffer(file.read(), dtype).reshape(shape)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return array


def _contents(header: Mapping[str, Any], arrays: Mapping[str, Floats]) -> tuple[Design, Reference]:
    parts = [_part(entry, index, arrays) for index, entry in enumerate(header["parts"])]
    if len({part.n_inputs for part in parts}) != 1:
        raise ValueError("its parts do not match")
    geometry = Design(*parts)
    outputs = arrays["outputs"]
    reference = Reference(outputs, arrays["noise"], arrays.get("rounded", outputs))
    if not outputs.size or {x.shape for x in reference} != {(geometry.size, outputs.shape[1])}:
        raise ValueError("its outputs do not match its points")
    if (reference.noise < 0).any():
        raise ValueError("its noise is negative")
    return geometry, reference


def _part(entry: Mapping[str, Any], index: int, arrays: Mapping[str, Floats]) -> Part:
    first, second, *rest = matrices = [arrays[f"{x}_{index}"] for x in _ARRAYS[entry["kind"]]]
    part: Part
    if entry["kind"] == "clouds":
        part = Clouds(first, second, int(entry["count"]), int(entry["seed"]))
        fits = len(first) == len(second) and min(part.count, part.seed + 1) > 0
    else:
        shifted = entry["kind"] == "shifted lines"
        origins = _shifted(first, int(entry["count"]), rest[1]) if shifted else first
        part = Lines(origins, second, rest[0])
        fits = {len(origins), len(second), len(rest[0])} <= {1, part.shape[0]}
    if not (fits and all(x.size for x in matrices) and first.shape[1] == second.shape[1]):
        raise ValueError("the shapes of its arrays do not match")
    return part


def _shifted(base: Floats, count: int, entries: Floats) -> ShiftedRows:
    rows, axes = entries[:, :2].clip(-1, MAX_FILE_BYTES).astype(np.intp).T
    places = np.ravel_multi_index((rows, axes), (count, base.shape[1]))
    if len(base) != 1 or entries.shape[1] != 3 or (np.diff(places) <= 0).any():
        raise ValueError("its shifts are out of order")
    return ShiftedRows(base[0], count, rows, axes, entries[:, 2])


def export_rows(
    path: PathLike, batches: Iterable[Floats], shape: tuple[int, int], prefix: str, dtype: str
) -> None:
    """Write a matrix as it arrives. Either format gives back every value exactly."""
    check_export_path(path)
    if math.prod(shape) > MAX_EXPORTED:
        raise InputError(
            f"That is {math.prod(shape):,} numbers, past the limit of {MAX_EXPORTED:,} for an "
            "export. Use a smaller design."
        )
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        if scratch.suffix.lower() == ".npy":
            _write_npy(file, batches, shape, dtype)
            return
        file.write(",".join(f"{prefix}{index}" for index in range(shape[1])).encode() + b"\n")
        for batch in batches:
            # Points on parallel lines repeat few values, and printing is what takes the time.
            values, positions = np.unique(batch, return_inverse=True)
            numerals = np.array(list(map(repr, values.tolist())), dtype=object)[positions]
            file.writelines((",".join(row) + "\n").encode() for row in numerals.tolist())


def _write_npy(
    file: IO[bytes], batches: Iterable[Floats], shape: tuple[int, int], dtype: str
) -> None:
    stored = np.dtype(dtype).newbyteorder("<")
    header = {"descr": stored.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for batch in batches:
        file.write(batch.astype(stored).tobytes())
