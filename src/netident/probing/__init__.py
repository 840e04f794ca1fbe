"""The few inputs that pin a network down, and twins that show when given inputs do not."""

from netident.probing.building import probes
from netident.probing.designs.clouds import Unreached
from netident.probing.designs.feasible_lines import is_feasible
from netident.probing.designs.frames import full_spark_frame, separating_vector
from netident.probing.probe_set import Probes, Strength, load_probes
from netident.probing.recorded import read_outputs
from netident.probing.sensitivity import Sensitivity
from netident.probing.twins.pair import TwinPair, twin_pair
from netident.probing.twins.search import Twin, twin
from netident.probing.verification import Outcome, Verification, WorstProbe, verify

__all__ = [
    "Outcome",
    "Probes",
    "Sensitivity",
    "Strength",
    "Twin",
    "TwinPair",
    "Unreached",
    "Verification",
    "WorstProbe",
    "full_spark_frame",
    "is_feasible",
    "load_probes",
    "probes",
    "read_outputs",
    "separating_vector",
    "twin",
    "twin_pair",
    "verify",
]
