"""Run the benchmarks and print Markdown tables: `python -m benchmarks [WORD ...] [--slow]`."""

import argparse
import pkgutil
from pathlib import Path

from benchmarks.harness import all_cases, measure_alone

CLOCKS = ("seconds", "CPU seconds")


def number(value):
    if isinstance(value, str | bool):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cell(name, figures, targets):
    if name not in targets:
        return number(figures[name])
    verdict = "≤" if figures[name] <= targets[name] else "**misses**"
    return f"{number(figures[name])} ({verdict} {number(targets[name])})"


def columns(module, index, case, clock):
    """The cells of a case by heading, or the reason for having none."""
    figures = measure_alone(module, index)
    if isinstance(figures, str):
        return {"not measured": figures}
    seconds = figures[clock]
    cells = {name: cell(name, figures, case.targets) for name in figures if name not in CLOCKS}
    for rival in case.rivals:
        theirs = measure_alone(module, index, rival)
        if isinstance(theirs, str):
            cells[rival] = theirs
            continue
        cells[f"{rival}: time over ours"] = number(theirs[clock] / seconds)
        others = (name for name in theirs if name not in (*CLOCKS, "megabytes"))
        cells |= {f"{rival}: {name}": number(theirs[name]) for name in others}
    return {clock: cell("seconds", {"seconds": seconds}, case.targets), **cells}


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the cases whose module and name hold all")
    parser.add_argument("--slow", action="store_true", help="include the cases that take minutes")
    parser.add_argument("--cpu", action="store_true", help="processor time, for a busy machine")
    options = parser.parse_args()
    modules = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]
    for module in (name for name in modules if not name.startswith("_")):
        chosen = [
            (index, case)
            for index, case in enumerate(all_cases(module))
            if all(word in f"{module} {case.name}" for word in options.words)
            and (options.slow or not case.slow)
        ]
        headings = None
        if chosen:
            print(f"\n### {module}")
        for index, case in chosen:
            cells = columns(module, index, case, CLOCKS[options.cpu])
            if list(cells) != headings:
                headings = list(cells)
                print()
                print_row("case", *headings)
                print("|---" * (len(cells) + 1) + "|")
            print_row(case.name, *cells.values())


if __name__ == "__main__":
    main()
