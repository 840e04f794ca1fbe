"""Puts one question to Marabou, in a Python of its own: `python _marabou.py FILE SECONDS`.

It prints the answer and the CPU seconds of solving, and is killed when they run out.
"""

import pickle
import signal
import sys
import time
from itertools import permutations

import numpy as np
from maraboupy import Marabou, MarabouCore
from maraboupy.MarabouNetwork import MarabouNetwork
from maraboupy.MarabouUtils import Equation


def encode(networks, low, high):
    """Both networks on shared inputs, a layer of each in turn, as its bound propagation needs."""
    query = MarabouNetwork()
    inputs = [query.getNewVariable() for _ in low]
    for variable, least, most in zip(inputs, low, high, strict=True):
        query.setLowerBound(variable, least)
        query.setUpperBound(variable, most)
    values = [inputs, inputs]
    for layers in zip(*networks, strict=True):
        sums = [[query.getNewVariable() for _ in bias] for _, bias, _ in layers]
        for (weights, bias, _), sources, own in zip(layers, values, sums, strict=True):
            for row, offset, variable in zip(weights, bias, own, strict=True):
                terms = [(x, w) for x, w in zip(sources, row, strict=True) if w]
                query.addEquality(*zip(*terms, (variable, -1.0), strict=True), -offset)
        if (leak := layers[0][2]) is None:
            values = sums
            continue
        values = [[query.getNewVariable() for _ in own] for own in sums]
        for z, y in zip(sums[0] + sums[1], values[0] + values[1], strict=True):
            query.addLeakyRelu(z, y, leak) if leak else query.addRelu(z, y)
    query.inputVars, query.outputVars = [np.array(inputs)], [np.array(values[0] + values[1])]
    return query, *values


def at_least(higher, lower, amount):
    equation = Equation(MarabouCore.Equation.GE)
    equation.addAddend(1.0, higher)
    equation.addAddend(-1.0, lower)
    equation.setScalar(amount)
    return equation


def violations(a, b, atol, margin, lowest):
    if atol is not None:
        return [
            [at_least(*pair, atol)] for x, y in zip(a, b, strict=True) for pair in ((x, y), (y, x))
        ]
    order = -1 if lowest else 1
    return [
        [at_least(*(a[c], a[j])[::order], margin) for j in range(len(a)) if j != c]
        + [at_least(*(b[k], b[c])[::order], 0.0)]
        for c, k in permutations(range(len(a)), 2)
    ]


def main(path, seconds):
    with open(path, "rb") as file:
        networks, box, *claim = pickle.load(file)
    query, a, b = encode(networks, *box)
    cases, options = violations(a, b, *claim), Marabou.createOptions(verbosity=0)
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, float(seconds))
    # One query for each case took it two to eight times as long.
    query.addDisjunctionConstraint(cases)
    answer = query.solve(verbose=False, options=options)[0]
    print(answer, time.process_time() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
