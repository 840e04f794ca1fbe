"""How many of each network's neurons the amalgam shares with another network."""

from collections import Counter
from typing import Any

import numpy as np

from netident.graph import Amalgam

_MAX_TICKS = 20


def draw(result: Amalgam, figure: Any) -> None:
    n_inputs = result.network.n_inputs
    images = [set([*embedding.values()][n_inputs:]) for embedding in result.embeddings]
    users = Counter(node for nodes in images for node in nodes)
    shared = np.array([sum(users[node] > 1 for node in nodes) for nodes in images])
    distinct = np.array([len(nodes) for nodes in images])
    clones = np.array([len(embedding) - n_inputs for embedding in result.embeddings]) - distinct

    axes, rows = figure.subplots(), np.arange(1, len(images) + 1)
    axes.barh(rows, shared, color="C0", label="shared with another network")
    axes.barh(rows, distinct - shared, left=shared, color="0.75", label="its own")
    if clones.any():
        axes.barh(rows, clones, left=distinct, color="C1", label="clones within it")
    axes.set(xlabel="neurons", ylabel="network", yticks=rows[:: 1 + len(rows) // _MAX_TICKS])
    axes.set_title(f"{result.neurons_after:,} neurons in place of {result.neurons_before:,}")
    axes.invert_yaxis()
    axes.locator_params(axis="x", integer=True)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
