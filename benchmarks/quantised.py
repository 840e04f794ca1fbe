"""`compare` on quantised copies: on data, and with no option."""

from functools import partial

import numpy as np

import netident as ni
from benchmarks.harness import Case, command, require

SENTENCES, LONGEST = 200, 128


def minilm_pair():
    download = partial(require("huggingface_hub").hf_hub_download, "Xenova/all-MiniLM-L6-v2")
    require("onnxruntime")
    return download("onnx/model.onnx"), download("onnx/model_quantized.onnx")


def minilm_on_data(folder):
    """Random tokens between the marks for start and end, padded to one length."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(8, LONGEST + 1, SENTENCES)
    mask = (np.arange(LONGEST) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30_000, mask.shape) * mask
    ids[:, 0], ids[np.arange(SENTENCES), lengths - 1] = 101, 102
    np.savez(folder / "rows.npz", input_ids=ids, attention_mask=mask, token_type_ids=0 * mask)
    return command("compare", *minilm_pair(), "--data", folder / "rows.npz", expect=3)


def minilm_plain(_):
    return command("compare", *minilm_pair(), expect=1)


def many_rows(folder):
    require("onnxruntime")
    quantising = require("tests.support.quantising")
    original = quantising.float_model(folder / "model.onnx")
    copy, rows = quantising.quantise(original, "qdq"), folder / "rows.npy"
    np.save(rows, quantising.inputs_for(original, 10**6))
    return lambda: {"rows": ni.compare(original, copy, data=rows, same_class=True).rows}


def cases():
    name = "MiniLM and its published int8 copy"
    yield Case(f"{name}, on 200 rows (command)", minilm_on_data, {"seconds": 15}, repeats=1)
    yield Case(f"{name}, with no option (command)", minilm_plain, repeats=1)
    yield Case("6-12-4 and its QDQ copy, on a million rows", many_rows)
