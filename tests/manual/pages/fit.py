import numpy as np


def prepare(request):
    rng = np.random.default_rng(0)
    speed, load = rng.normal(size=(2, 600))
    torque = 2 * np.tanh(1.5 * speed - load) + np.tanh(0.5 * speed + 2 * load + 1)
    rows = np.c_[speed, load, torque + 0.01 * rng.normal(size=600)]
    np.savetxt("runs.csv", rows, "%.6f", ",", header="speed,load,torque", comments="")
