"""Whole models: the user's own graph as a program of primitives, with its weights left in place."""

from netident.model.builder import Builder
from netident.model.interpreter import Interpreter, interpret
from netident.model.kernels import Window
from netident.model.program import Guard, Node, Op, Program
from netident.model.protocol import AS_GOOD_AS_INFINITE, FreeAxis, InputPort, Model, Tensors
from netident.model.recorder import Operand, Value
from netident.model.weights import Weight

__all__ = [
    "AS_GOOD_AS_INFINITE",
    "Builder",
    "FreeAxis",
    "Guard",
    "InputPort",
    "Interpreter",
    "Model",
    "Node",
    "Op",
    "Operand",
    "Program",
    "Tensors",
    "Value",
    "Weight",
    "Window",
    "interpret",
]
