"""Run the benchmarks and print a Markdown table: `python -m benchmarks [WORD ...] [--slow]`."""

import argparse
import pkgutil
from pathlib import Path

from benchmarks.harness import all_cases, measure_alone


def number(value):
    if isinstance(value, str | bool):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cell(name, figures, targets):
    if name not in targets:
        return number(figures[name])
    verdict = "≤" if figures[name] <= targets[name] else "**misses**"
    return f"{number(figures[name])} ({verdict} {number(targets[name])})"


def other_figures(figures, targets):
    names = (name for name in figures if name not in ("seconds", "megabytes"))
    return [f"{name} {cell(name, figures, targets)}" for name in names]


def row(module, index, case):
    figures = measure_alone(module, index)
    if isinstance(figures, str):
        return [case.name, "", "", figures]
    notes = other_figures(figures, case.targets)
    for rival in case.rivals:
        theirs = measure_alone(module, index, rival)
        if not isinstance(theirs, str):
            ratio = f"{number(theirs['seconds'] / figures['seconds'])} times as long"
            theirs = ", ".join([ratio, *other_figures(theirs, {})])
        notes.append(f"{rival}: {theirs}")
    usage = [cell(name, figures, case.targets) for name in ("seconds", "megabytes")]
    return [case.name, *usage, "; ".join(notes)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the cases whose module and name hold all")
    parser.add_argument("--slow", action="store_true", help="include the cases that take minutes")
    options = parser.parse_args()
    modules = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]
    for module in (name for name in modules if not name.startswith("_")):
        chosen = [
            (index, case)
            for index, case in enumerate(all_cases(module))
            if all(word in f"{module} {case.name}" for word in options.words)
            and (options.slow or not case.slow)
        ]
        if chosen:
            print(f"\n### {module}\n\n| Case | Seconds | Peak MB | Figures |\n|---|---|---|---|")
        for index, case in chosen:
            print("| " + " | ".join(row(module, index, case)) + " |", flush=True)


if __name__ == "__main__":
    main()
