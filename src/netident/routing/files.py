"""What only the files can add to a comparison of two networks."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from netident.comparison import Comparison, Proof, Verdict, compare
from netident.errors import InputError
from netident.files import PathLike
from netident.formats import load, open_tensors
from netident.routing.sides import Side

if TYPE_CHECKING:
    from netident.comparison.whole import WholeProof

_Proof = TypeVar("_Proof", bound="Proof | WholeProof")


def file_hash(path: PathLike) -> str:
    """SHA-256 of a model file, or of the file of weights that a model folder stands for."""
    if Path(path).is_dir():
        with open_tensors(path) as tensors:
            path = tensors.path
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_of(side: Side, proof: "Proof | WholeProof") -> str:
    """A module has no file. Replaying checks the models afresh, so nothing rests on the hash."""
    if side.path is None:
        return ""
    if isinstance(proof, Proof) or side.kind != "folder":
        return file_hash(side.path)
    with open_tensors(side.path) as tensors:
        files = side.path / "config.json", *sorted(tensors.files)
    return hashlib.sha256("".join(map(file_hash, files)).encode()).hexdigest()


def tie_to_files(proof: _Proof, a: Side, b: Side) -> _Proof:
    return replace(proof, hashes=(_hash_of(a, proof), _hash_of(b, proof)))


def in_proof_order(proof: "Proof | WholeProof", a: Side, b: Side) -> tuple[Side, Side]:
    """The two models in the order that the proof has them. Other files are refused."""
    hashes = _hash_of(a, proof), _hash_of(b, proof)
    if proof.hashes in (None, hashes):
        return a, b
    if proof.hashes == hashes[::-1]:
        if isinstance(proof, Proof) and proof.rule is not None:
            raise InputError(f"The proof is about the classes of {b.name}. Name that file first.")
        return b, a
    strangers = [
        side.name
        for side, own in zip((a, b), hashes, strict=True)
        if own not in (proof.hashes or ())
    ]
    raise InputError(
        f"The proof was made for other files: the SHA-256 of {' and '.join(strangers) or b.name} "
        "is not the one that it records. Run compare with --proof to make a new one."
    )


def blame_header(comparison: Comparison, paths: Sequence[Path | None]) -> Comparison:
    """Say so if the networks differ only by the clipping and normalisation of a .nnet header."""
    has_header = [path is not None and path.suffix.lower() == ".nnet" for path in paths]
    if (
        comparison.verdict is Verdict.EQUIVALENT
        or not any(has_header)
        or any(x.is_quantised for x in comparison.networks)
    ):
        return comparison
    a, b = (
        load(path, raw=True) if path and header else network
        for path, header, network in zip(paths, has_header, comparison.networks, strict=True)
    )
    is_stripped = any(x.scope != y.scope for x, y in zip((a, b), comparison.networks, strict=True))
    if not is_stripped or compare(a, b, timeout=0).verdict is not Verdict.EQUIVALENT:
        return comparison
    note = "Only the .nnet header differs, which clips and normalises; see --raw."
    return replace(comparison, notes=(note,))
