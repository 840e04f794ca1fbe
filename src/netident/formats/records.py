"""What our own files say about a network, beside its weights."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from netident.errors import InputError
from netident.formats.precision import as_stored, read_precision
from netident.network import Network, Port, Precision, Signature
from netident.network.storage import PRECISIONS

METADATA_KEY = "netident"
VERSION = 1


@dataclass(frozen=True)
class LabelOutput:
    """A classifier's output `name`: the class with the largest probability.

    Attributes:
        map_name: The output that gives probabilities as one map per sample, if they come so.
    """

    name: str
    classes: tuple[int | str, ...]
    map_name: str | None

    def around(self, signature: Signature) -> "ClassifierSignature":
        return ClassifierSignature(signature.inputs, signature.outputs, self)


@dataclass(frozen=True)
class ClassifierSignature(Signature):
    labels: LabelOutput


def check_version(record: Mapping[str, Any]) -> Mapping[str, Any]:
    if record["version"] != VERSION:
        raise InputError(
            f"it is in version {record['version']} of netident's format, and this netident reads "
            f"version {VERSION}. Upgrade netident."
        )
    return record


def stamp(precision: Precision) -> str:
    """For formats that describe the graph themselves: what they would otherwise forget."""
    return json.dumps({"version": VERSION, "precision": asdict(precision)})


def with_stamp(network: Network, text: str | None) -> Network:
    """Weights may once have been stored more coarsely than they are now."""
    if text is None:
        return network
    return as_stored(network, read_precision(check_version(json.loads(text))["precision"]))


def read_signature(record: Mapping[str, Any] | None) -> Signature | None:
    """The inverse of `dataclasses.asdict`, after a trip through JSON."""
    if record is None:
        return None
    inputs, outputs = (
        tuple(Port(port["name"], tuple(port["shape"]), port["dtype"]) for port in record[side])
        for side in ("inputs", "outputs")
    )
    if not (inputs and outputs and all(port.dtype in PRECISIONS for port in inputs + outputs)):
        raise ValueError("its inputs or outputs are misdescribed")
    signature = Signature(inputs, outputs)
    if labels := record.get("labels"):
        signature = LabelOutput(**labels | {"classes": tuple(labels["classes"])}).around(signature)
    return signature
