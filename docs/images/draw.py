"""Draw the README's picture. It needs the extras plot and transformers."""

import copy
from pathlib import Path

import torch
import transformers

import netident as ni

original = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
port = copy.deepcopy(original)
with torch.no_grad():
    port.encoder.layer[3].intermediate.dense.weight[7] *= 1.01

figure = ni.plot(ni.compare(original, port))
figure.suptitle("MiniLM against a copy with one row of one matrix changed by 1%", fontsize=11)
figure.set_size_inches(8, 3.8)
figure.savefig(Path(__file__).with_name("first-difference.png"), dpi=110)
