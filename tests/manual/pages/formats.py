import numpy as np
from safetensors.numpy import save_file

import netident as ni
from tests.support.networks import random_network


def prepare(request):
    ni.save(random_network((4, 8, 2)), "model.nnet")
    rng = np.random.default_rng(0)
    for name in "ab":
        own = {"conv1.weight": rng.normal(size=(2, 1, 3, 3)), "fc.weight": np.ones((2, 4))}
        save_file(own, f"{name}.safetensors")
