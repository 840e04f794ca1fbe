"""Train the network that `netident demo` hides.

The data are scikit-learn's digits, from "Optical Recognition of Handwritten Digits" by
E. Alpaydin and C. Kaynak (UCI Machine Learning Repository). Inputs are 64 pixels from 0 to 16,
and outputs are the logits of the ten digits.
"""

from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import netident as ni

BRIGHTEST = 16


def main() -> None:
    train, test, labels, truth = train_test_split(*load_digits(return_X_y=True), random_state=0)
    model = MLPClassifier((36,), max_iter=1000, random_state=0).fit(train / BRIGHTEST, labels)
    first, second = (weights.T for weights in model.coefs_)
    network = ni.Network.from_layers([first / BRIGHTEST, second], model.intercepts_, "relu")
    print(f"{network}: {(network(test).argmax(axis=1) == truth).mean():.1%} of held-out digits")
    ni.save(network, Path(__file__).parents[1] / "src/netident/data/digits.npz")


if __name__ == "__main__":
    main()
