"""Files that hold named tensors and no graph: safetensors, PyTorch state dicts and npz."""
