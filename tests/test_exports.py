"""Every type that a public call returns can be imported from a public module."""

import ast
import importlib
import inspect
import re
import sys
from pathlib import Path

import netident as ni

PUBLIC = [
    "netident",
    "netident.activations",
    "netident.activations.identifiable",
    "netident.graph",
    "netident.probing",
    "netident.testing",
    "netident.types",
]
INTERNAL = ("rewritten",)
"""Undocumented fields, through which a result reaches its model and saves it."""


def exported():
    modules = map(importlib.import_module, PUBLIC)
    return [getattr(x, name) for x in modules for name in getattr(x, "__all__", None) or vars(x)]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("netident.")


def named_in(annotation, module):
    """Our classes in an annotation, which may be text and name what only type checkers import."""
    if not isinstance(annotation, str):
        is_interface = getattr(annotation, "_is_protocol", False)
        if inspect.isclass(annotation) and is_ours(annotation) and not is_interface:
            yield annotation
        for part in getattr(annotation, "__args__", ()):
            yield from named_in(getattr(part, "__forward_arg__", part), module)
        return
    tree = ast.parse(Path(module.__file__).read_text(encoding="utf-8"))
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    homes = {x.name: node.module for node in imports for x in node.names}
    for name in re.findall(r"\w+", annotation):
        home = homes.get(name, "")
        owner = importlib.import_module(home) if home.startswith("netident") else module
        if hasattr(owner, name):
            yield from named_in(getattr(owner, name), owner)


def returned_by(thing):
    """A function's result; for a class, its public fields and what its public methods return."""
    if inspect.isfunction(thing := inspect.unwrap(thing)):
        yield from named_in(thing.__annotations__.get("return"), sys.modules[thing.__module__])
    for kind in filter(is_ours, getattr(thing, "__mro__", ())):
        for name, annotation in inspect.get_annotations(kind).items():
            if not name.startswith(("_", *INTERNAL)) and "ClassVar" not in str(annotation):
                yield from named_in(annotation, sys.modules[kind.__module__])
        for name, member in vars(kind).items():
            for wrapper in ("fget", "func", "__func__"):
                member = getattr(member, wrapper, member)
            if inspect.isfunction(member) and not name.startswith("_"):
                yield from returned_by(member)


def unexported():
    """Each with the name of what returns it."""
    public = [x for x in exported() if is_ours(x) and hasattr(x, "__name__")]
    return {kind: x.__name__ for x in public for kind in returned_by(x) if kind not in public}


def test_every_returned_type_is_exported():
    assert ni.Recovery in returned_by(ni.recover)
    assert ni.Status in returned_by(ni.Recovery)
    assert unexported() == {}, "Add them to netident/types.py."


def test_what_a_verb_returns_is_at_the_top():
    top = [getattr(ni, name) for name in ni.__all__]
    verbs = filter(inspect.isfunction, top)
    assert [kind for verb in verbs for kind in returned_by(verb) if kind not in top] == []
