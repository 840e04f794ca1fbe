"""The one model that `inspect` and `reduce` read."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netident.cli.options import ReadOptions
from netident.cli.sources import open_models
from netident.formats.examples import read_example
from netident.rewriting.shrinking.subject import Subject

if TYPE_CHECKING:
    from netident.rewriting.shrinking.results import WholeInspection, WholeReduction


def open_subject(model: Path, example: Path | None, read: ReadOptions) -> Subject:
    given = None if example is None else read_example(example)
    subject = Subject.of(open_models([model])[0], given, read.load, str(model))
    return replace(subject, activation=read.activation, layers=read.layers, until=read.until)


def whole_data(result: WholeInspection | WholeReduction) -> dict[str, Any]:
    return {**result.as_dict(), "scope": result.scope}
