"""The separator of a text table, as the file declares it or `csv.Sniffer` finds it."""

import csv
import re
from pathlib import Path

from netident.errors import InputError

_SEPARATORS = "\t;|, "
"""In order of preference: commas and spaces also occur inside numbers and dates."""
_DECLARED = re.compile(rf'"?sep=([{_SEPARATORS}])')
"""A first line that Excel understands too."""
_INSIDE_A_CELL = re.compile(
    r'"[^"]*"|[^\W\d][ ,;|]+(?=[^\W\d])|(?<!\S)[-+−]?\d[\d.]*,\d[\d.eE+-]*(?!\S)'
)
"""Quoted text, the gaps between words, and a number with a comma that stands alone."""


def find_separator(file: Path, lines: list[str]) -> str:
    """From the first lines. For a single column it is a comma, which then splits nothing."""
    if declared := _DECLARED.match(lines[0]):
        return declared[1]
    # The sniffer wants equal counts in each line. So it is shown only which separators a line has,
    # which lets rows be short or padded, and only the later lines with numbers, to avoid titles.
    filled = [(k, line.strip(" ")) for k, line in enumerate(lines, 1) if re.search(r"\b\d", line)]
    shown = {
        number: "".join(sorted(set(_INSIDE_A_CELL.sub("x", line)).intersection(_SEPARATORS)))
        for number, line in filled[len(filled) // 2 :]
    }
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff("\n".join(f"x{x}" for x in shown.values()), _SEPARATORS).delimiter
    except csv.Error:
        if set("".join(shown.values())) - {","}:
            few, many = (pick(shown, key=shown.__getitem__) for pick in (min, max))
            raise InputError(
                f"{file}: line {few}, {lines[few - 1][:40]!r}, is not divided into cells as line "
                f"{many} is, {lines[many - 1][:40]!r}. Correct the faulty one, or name the "
                "separator in a first line such as sep=;"
            ) from None
        return ","
