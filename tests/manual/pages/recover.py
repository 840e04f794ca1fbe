from pathlib import Path

import netident as ni
from tests.support.networks import random_block, random_network


def prepare(request):
    ni.save(random_network((64, 32, 10)), "model.onnx")
    ni.save(random_block((8, 12, 8)), "block.onnx")
    Path("block.py").write_text(
        "from tests.support.networks import random_block\n\npredict = random_block((8, 12, 8))\n",
        encoding="utf-8",
    )
