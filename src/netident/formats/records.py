"""What our own files say about a network, beside its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from netident.errors import InputError
from netident.network import Port, Signature

METADATA_KEY = "netident"
VERSION = 1


@dataclass(frozen=True)
class Labels:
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
    labels: Labels


def check_version(record: Mapping[str, Any]) -> Mapping[str, Any]:
    if record["version"] != VERSION:
        raise InputError(
            f"it is in version {record['version']} of netident's format, and this netident reads "
            f"version {VERSION}. Upgrade netident."
        )
    return record


def read_signature(record: Mapping[str, Any] | None) -> Signature | None:
    """The inverse of `dataclasses.asdict`, after a trip through JSON."""
    if record is None:
        return None
    inputs, outputs = (
        tuple(Port(port["name"], tuple(port["shape"]), port["dtype"]) for port in record[side])
        for side in ("inputs", "outputs")
    )
    signature = Signature(inputs, outputs)
    if labels := record.get("labels"):
        signature = Labels(**labels | {"classes": tuple(labels["classes"])}).around(signature)
    return signature
