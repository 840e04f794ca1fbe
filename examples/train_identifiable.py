"""Train a digit classifier with the clipped ReLU, and with its identifiable neighbour.

Both start from the same weights and see the same batches. Needs PyTorch and scikit-learn, which
ships the data (Alpaydin and Kaynak's handwritten digits, from the UCI repository).
Run it as `python examples/train_identifiable.py`.
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import netident as ni


def train(activation, images, labels, seed, epochs):
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=shape) / np.sqrt(shape[1]) for shape in [(32, 64), (10, 32)]]
    module = ni.to_torch(ni.Network.from_layers(weights, None, activation))
    optimiser = torch.optim.Adam(module.parameters(), lr=0.01)
    images, labels = torch.from_numpy(images), torch.from_numpy(labels)
    for _ in range(epochs):
        for batch in np.array_split(rng.permutation(len(images)), 10):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(module(images[batch]), labels[batch]).backward()
            optimiser.step()
    return ni.from_torch(module)


def main(seed=0, epochs=30):
    images, labels = load_digits(return_X_y=True)
    seen, unseen, seen_labels, unseen_labels = train_test_split(
        images / 16, labels, random_state=seed, stratify=labels
    )
    accuracies = []
    for activation in ("clipped_relu", ni.identifiable_activation("clipped_relu", epsilon=1e-3)):
        network = train(activation, seen, seen_labels, seed, epochs)
        accuracies.append(float(np.mean(network(unseen).argmax(axis=1) == unseen_labels)))
        print(f"{accuracies[-1]:.1%} of {len(unseen)} unseen digits right with {activation}")
    print(f"\n{ni.inspect(network)}")
    return accuracies


if __name__ == "__main__":
    main()
