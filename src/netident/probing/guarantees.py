"""What each design shows, in plain words."""

from collections.abc import Sequence

from netident.display import count, listed
from netident.network import Network
from netident.probing.designs.clouds import Unreached
from netident.probing.designs.kinks import Kinks

_EXACT = (
    "It assumes exact values: agreement within a tolerance shows only what the sensitivity says."
)


def one_layer(network: Network, kinks: Kinks, design: str, dtype: str) -> str:
    plain = network.head is None and network.output.activation.is_identity
    neurons = count(len(kinks), "ReLU or leaky ReLU neuron")
    sentences = [
        f"Any network with one hidden layer of at most {neurons}"
        f"{'' if plain else ' and the same output function'}, with or without a linear skip, that "
        "gives these outputs is the same function on all inputs.",
        "A rival with more neurons can pass any finite set, and so can a deeper one.",
    ]
    if kinks.capacity > sum(network.widths):
        sentences.append("A clipped neuron counts as two.")
    if len(kinks) < kinks.capacity:
        sentences.append(_spare_neurons(network, kinks))
    sentences.append(_EXACT)
    if design == "compact":
        sentences.append("This design's proof has no margin for rounding at all.")
    if dtype != "float32":
        sentences.append("The points must be fed as float64, since float32 may move them.")
    return " ".join(sentences)


def _spare_neurons(network: Network, kinks: Kinks) -> str:
    hyperplanes = count(len(kinks), "hyperplane")
    counts = f"This network bends along {hyperplanes} but has room for {kinks.capacity:,}"
    # A spare leaky neuron cannot be switched off, so the argument covers plain ReLU only.
    if all(x.activation.homogeneous and x.activation.tails[0].slope == 0 for x in network.hidden):
        return (
            f"{counts}, so no finite set can pin it down against rivals of its own width: "
            "a spare neuron can hide a kink beyond every probe."
        )
    return f"{counts}, so rivals of its own width are not covered."


def random_points(network: Network, *, all_pairs: bool) -> str:
    claim = (
        "any two networks of this architecture that agree on these points are the same function"
        if all_pairs
        else "any network of this architecture that gives these outputs is the same function as "
        "this one"
    )
    return (
        f"With probability one, {claim}. That covers all values of the {network.n_parameters:,} "
        "parameters, but no larger network. The theorem is about real random points, for which "
        f"these floats stand in; that cannot be checked. {_EXACT}"
    )


def universal(network: Network) -> str:
    return (
        f"Any two networks with one hidden layer of at most "
        f"{count(network.widths[0], 'tanh or sigmoid neuron')} and affine outputs that agree on "
        f"these points are the same function on all inputs. Wider rivals are not covered. {_EXACT}"
    )


UNREPRESENTABLE = (
    "float64 cannot hold this many distinct points on a line, so nothing is guaranteed and only "
    "the size is known."
)


def boundaries(
    reason: str, unreached: Sequence[Unreached], unused: Sequence[str], *, in_box: bool
) -> str:
    sentences = [
        f"No theorem applies, because {reason}.",
        "Matching these outputs shows local uniqueness at most: a distant network of the same "
        "shape may match them too, and a rival with more neurons can pass any finite set.",
    ]
    where = "in the box" if in_box else "in the region searched"
    never = [neuron.name for neuron in unreached if neuron.proved]
    missed = [neuron.name for neuron in unreached if not neuron.proved]
    others = "other " if unreached else ""
    if never:
        sentences.append(f"Not reached, and proved never to switch {where}: {listed(never)}.")
    if missed:
        sentences.append(f"Not reached, though they may switch somewhere: {listed(missed)}.")
    sentences.append(f"The probes cross every {others}neuron's boundary.")
    if unused:
        sentences.append(
            f"No probe was found that uses {count(len(unused), 'weight')}, where a change may "
            f"pass unseen: {listed(unused)}."
        )
    return " ".join(sentences)


def cut_short(size: int, wanted: int) -> str:
    if size == wanted:
        return "The timeout cut short the search for the neurons' boundaries."
    return (
        f"The timeout allowed {size:,} random points in place of {wanted:,}, which may be too few "
        "even for local uniqueness."
    )
