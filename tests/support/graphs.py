"""Small neuron graphs whose few distinct weights make shared neurons and clones common."""

from hypothesis import strategies as st

from netident import graph

INPUTS = ["x", "y"]


@st.composite
def small_graphs(draw, *, layered=True, max_width=3, weights=(-1.0, 1.0, 2.0), activation="tanh"):
    """A network with activated outputs at any level. It may have clones and unused nodes."""
    levels, edges, biases = [INPUTS], [], {}
    for level in range(draw(st.integers(1, 3))):
        sources = levels[-1] if layered else [node for nodes in levels for node in nodes]
        levels.append([f"n{level}{k}" for k in range(draw(st.integers(1, max_width)))])
        for node in levels[-1]:
            parents = draw(st.lists(st.sampled_from(sources), min_size=1, max_size=2, unique=True))
            edges += [(parent, node, draw(st.sampled_from(weights))) for parent in parents]
            biases[node] = draw(st.sampled_from([0.0, 0.5]))
    outputs = draw(st.lists(st.sampled_from([*biases]), min_size=1, max_size=3, unique=True))
    return graph.from_edges(edges, activation, biases=biases, inputs=INPUTS, outputs=outputs)


def clone_free_graphs(**options):
    return small_graphs(**options).map(lambda network: graph.amalgam(network).network)


def edges_of(network):
    return {
        (parent, node): weight
        for node in graph.nodes(network)
        for parent, weight in graph.parents(network, node).items()
    }


def node_values(network, points, nodes):
    return graph.ancestor_subnetwork(network, nodes, keep_inputs=True)(points)


def zero_network(activation):
    """The paper's clone-free network that is identically zero under the clipped ReLU."""
    edges = [("x", "a", 1), ("x", "b", 2), ("x", "c", 2)]
    edges += [("a", "out", 1), ("b", "out", -0.5), ("c", "out", -0.5)]
    return graph.from_edges(edges, activation, biases={"c": -1})
