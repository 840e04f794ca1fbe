import pytest

import netident as ni
from tests.support.networks import random_network


def prepare(request):
    pytest.importorskip("transformers")
    import torch

    from tests.support.whole.disguises import exported
    from tests.support.whole.masking import half_masked, resnet

    image = {"input": torch.zeros(1, 3, 32, 32)}
    exported(half_masked(resnet(8, (1,)), shifts=True), image, "pruned.onnx")
    ni.save(random_network((2, 12, 12, 1)), "controller.onnx", dtype="float32")
