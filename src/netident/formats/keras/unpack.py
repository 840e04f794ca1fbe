"""A script that turns the HDF5 file on its standard input into a JSON line and NumPy arrays.

It runs in a process of its own, and imports nothing of netident so as to start quickly.
Its arguments are the most numbers to read and the most seconds of CPU time to spend.
"""

import io
import json
import signal
import sys
from typing import Any

import h5py
import numpy as np

ATTRIBUTES = ("model_config", "layer_names", "weight_names", "dtype")


def unpack(content: bytes, limit: int) -> tuple[dict[str, Any], list[np.ndarray]]:
    with h5py.File(io.BytesIO(content)) as file:
        items: dict[str, Any] = {"": file}
        file.visititems(items.__setitem__)  # Follows no links.
        items = {name: item for name, item in items.items() if not name.startswith("optimizer")}
        attributes = {
            name: {key: _text(item.attrs[key]) for key in ATTRIBUTES if key in item.attrs}
            for name, item in items.items()
        }
        datasets = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset)}
        for name, dataset in datasets.items():
            if dataset.external or dataset.is_virtual:
                return {"refusal": f'the tensor "{name}" refers to another file.'}, []
        datasets = {k: x for k, x in datasets.items() if x.dtype.kind in "fiu" or x.dtype == "V2"}
        if (size := sum(dataset.size for dataset in datasets.values())) > limit:
            return {"size": size}, []
        index = {"size": size, "attributes": attributes, "tensors": list(datasets)}
        return index, [dataset[...] for dataset in datasets.values()]


def _text(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_text(item) for item in value]
    return value.decode() if isinstance(value, bytes) else str(value)


def main() -> None:
    content = sys.stdin.buffer.read()
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[2]))
    index, arrays = unpack(content, int(sys.argv[1]))
    output = io.BytesIO()
    output.write(json.dumps(index).encode() + b"\n")
    for array in arrays:
        np.save(output, array, allow_pickle=False)
    sys.stdout.buffer.write(output.getbuffer())


if __name__ == "__main__":
    main()
