import numpy as np

import netident as ni
from tests.support.networks import random_network


def prepare(request):
    ni.save(random_network((4, 6, 1)), "model.onnx")
    rows = np.random.default_rng(0).normal(size=(1000, 4))
    np.savetxt("tests.csv", rows[:25], delimiter=",")
    np.savetxt("more_tests.csv", rows, delimiter=",")
