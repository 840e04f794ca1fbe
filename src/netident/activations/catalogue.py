"""Looking up any activation by its spec."""

import copyreg

from netident.activations.activation import Activation
from netident.activations.definitions import ActivationLike, named_activation, normalised


def get_activation(activation: ActivationLike) -> Activation:
    """Look up an activation written as `"tanh"`, `"leaky_relu(0.1)"` or `"elu(alpha=2)"`.

    `"identifiable(tanh, epsilon=0.01)"` stands for a call of `identifiable_activation`.
    """
    if isinstance(activation, str):
        spec = normalised(activation)
        if spec.partition("(")[0].strip() == "identifiable":
            from netident.activations.identifiable import identifiable_from_spec

            return identifiable_from_spec(spec)
    return named_activation(activation)


# An activation's functions are closures, which pickle cannot send to another process.
copyreg.pickle(Activation, lambda activation: (get_activation, (activation.spec,)))
