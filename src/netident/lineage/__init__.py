"""Whether two models share an origin, judged by the units that they have in common."""

from netident.lineage.deciding import trace_lineage
from netident.lineage.result import LayerOrigin, Lineage, Relation

__all__ = ["LayerOrigin", "Lineage", "Relation", "trace_lineage"]
