"""`align`: how two models are related, and one of them rearranged to sit closest to the other."""

from netident.rewriting.aligning.result import (
    AlignedGroup,
    DenseAlignment,
    ModelAlignment,
    WholeAlignment,
)
from netident.rewriting.aligning.routes import align

__all__ = ["AlignedGroup", "DenseAlignment", "ModelAlignment", "WholeAlignment", "align"]
