"""An ONNX file as a whole model, with no unrolling and no need for torch."""

from netident.formats.onnx.whole.model import OnnxModel

__all__ = ["OnnxModel"]
