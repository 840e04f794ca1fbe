"""Whether two models share an origin, judged by the units that they have in common."""

from netident.lineage.deciding import lineage_of_traced, trace_lineage
from netident.lineage.result import LayerOrigin, Lineage, Relation
from netident.lineage.sampling import TracedPair

__all__ = ["LayerOrigin", "Lineage", "Relation", "TracedPair", "lineage_of_traced", "trace_lineage"]
