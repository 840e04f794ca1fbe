"""Figure 1 of Xia and Xu: 24 points on four lines pin down a network of two ReLU neurons.

Run it as `python examples/figure_1.py [picture.png]`.
"""

import sys

import numpy as np

import netident as ni


def main(picture="figure_1.png"):
    network = ni.Network.from_layers([[[1, 1], [1, -1]], [[1, 1]]], None, "relu")
    origins = np.array([[0, 1], [0.5, -1.25], [1.5, 0], [-1, 0.25]])
    directions = np.array([[4, 1], [8, -1], [1, 8], [-1, 4]])
    probes = ni.probes(network, design="paper", lines=(origins, directions))
    print(probes)

    # The values alone give the kinks: the six on each line lie on three straight pieces.
    points, values = probes.points.reshape(4, 3, 2, 2), probes.outputs.reshape(4, 3, 2)
    kinks = []
    for pairs, heights, origin, direction in zip(points, values, origins, directions, strict=True):
        offsets = (pairs - origin) @ direction / (direction @ direction)
        slopes = np.diff(heights)[:, 0] / np.diff(offsets)[:, 0]
        intercepts = heights[:, 0] - slopes * offsets[:, 0]
        kinks.extend(origin - np.outer(np.diff(intercepts) / np.diff(slopes), direction))
    kinks = np.array(kinks)
    print("The kinks, found from the values, all have |x| = |y|:", kinks.round(3).tolist())

    figure = ni.plot(probes)
    axes = figure.axes[0]
    axes.scatter(*kinks.T, color="tab:blue", zorder=4, label="kinks found from the values")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set_aspect("equal")
    figure.savefig(picture, dpi=150)
    return probes, kinks


if __name__ == "__main__":
    main(*sys.argv[1:])
