"""Copies of a torch module that compute the same function."""

import copy
import logging
import warnings

import torch
from torch import nn


def output_axis(layer):
    """transformers' Conv1D is a linear layer with its matrix transposed."""
    return int(type(layer).__name__ == "Conv1D" or isinstance(layer, nn.ConvTranspose2d))


def unit_sets(module, architecture):
    """For each set of neurons: its producers, readers and scaled producers, and its groups."""
    layers = dict(module.named_modules())
    for pattern in architecture.units:
        for units in pattern.in_model(module):
            names = [part.split() for part in (units.producers, units.readers, units.scaled)]
            if all(name in layers for part in names for name in part):
                yield *([layers[name] for name in part] for part in names), units.groups


def _along(vector, tensor, axis):
    return vector.reshape([-1 if k == axis else 1 for k in range(tensor.ndim)])


def _own_tensors(layer):
    """Each with the axis that runs over the layer's outputs."""
    tensors = (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
    return [(x, output_axis(layer) * (x.ndim > 1)) for x in tensors if x.ndim]


def rearranged(module, architecture, seed=0):
    """With neurons and heads shuffled, and scales moved across them."""
    module, rng = copy.deepcopy(module), torch.Generator().manual_seed(seed)
    for producers, readers, scaled, groups in unit_sets(module, architecture):
        count = groups or producers[0].weight.shape[output_axis(producers[0])]
        order = torch.randperm(count, generator=rng)
        scales = torch.empty(count).uniform_(-1, 1, generator=rng).exp()
        reading = [(layer.weight, 1 - output_axis(layer)) for layer in readers]
        for layer in scaled:
            for tensor in layer.parameters(recurse=False):
                axis = output_axis(layer) * (tensor.ndim > 1)
                tensor *= _along(
                    scales.repeat_interleave(tensor.shape[axis] // count), tensor, axis
                )
        for tensor, axis in reading if scaled else ():
            tensor /= _along(scales.repeat_interleave(tensor.shape[axis] // count), tensor, axis)
        for tensor, axis in [*(x for layer in producers for x in _own_tensors(layer)), *reading]:
            places = torch.arange(tensor.shape[axis]).reshape(count, -1)[order].ravel()
            tensor.copy_(tensor.index_select(axis, places))
    return module


def with_mixed_heads(module, heads, seed=0):
    """For BERT: an invertible map between each head's queries and keys, and values and outputs."""
    module, rng = copy.deepcopy(module), torch.Generator().manual_seed(seed)

    def mixer(size):
        noise = torch.randn(heads, size // heads, size // heads, generator=rng).double()
        return torch.block_diag(*(torch.eye(size // heads) + 0.3 * noise / (size // heads) ** 0.5))

    def apply(matrix, layer):
        layer.weight.copy_(matrix @ layer.weight.double())
        layer.bias.copy_(matrix @ layer.bias.double())

    for layer in module.encoder.layer:
        own, output = layer.attention.self, layer.attention.output.dense
        first, second = mixer(own.query.out_features), mixer(own.value.out_features)
        apply(first, own.query)
        apply(first.inverse().T, own.key)
        apply(second, own.value)
        output.weight.copy_(output.weight.double() @ second.inverse())
    return module


def rotated(llama, seed=0):
    """With the norms' gains folded into their readers, and the residual stream rotated."""
    llama, size = copy.deepcopy(llama).float(), llama.config.hidden_size
    noise = torch.randn(size, size, generator=torch.Generator().manual_seed(seed))
    rotation, body = torch.linalg.qr(noise.double())[0], llama.model
    llama.config.tie_word_embeddings = False
    llama.lm_head.weight = nn.Parameter(llama.lm_head.weight.clone(), requires_grad=False)

    def read(norm, *layers):
        for layer in layers:
            layer.weight.copy_(layer.weight.double() * norm.weight @ rotation)
        norm.weight.fill_(1)

    body.embed_tokens.weight.copy_(body.embed_tokens.weight.double() @ rotation)
    for layer in body.layers:
        own, mlp = layer.self_attn, layer.mlp
        read(layer.input_layernorm, own.q_proj, own.k_proj, own.v_proj)
        read(layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
        for writer in (own.o_proj, mlp.down_proj):
            writer.weight.copy_(rotation.T @ writer.weight.double())
    read(body.norm, llama.lm_head)
    return llama


def in_16_bits(module, dtype):
    """Only the stored weights: a checkpoint does not hold rotary frequencies."""
    module = copy.deepcopy(module)
    stored = module.state_dict()
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name in stored and tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    return module


class _Flat(nn.Module):
    """Takes its inputs by position and gives a tuple, as the exporters want."""

    def __init__(self, module, names):
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *inputs):
        return tuple(self.named(inputs).values())

    def named(self, inputs):
        result = self.module(**dict(zip(self.names, inputs, strict=True)))
        if hasattr(result, "items"):
            return {key: x for key, x in result.items() if isinstance(x, torch.Tensor)}
        parts = result if isinstance(result, tuple) else (result,)
        return {f"output{k}": x for k, x in enumerate(parts)}


def exported(module, example, path, *, dynamo=False, free=None):
    """Write it as ONNX. `free` maps inputs to their free axes."""
    flat, inputs = _Flat(module, list(example)).eval(), tuple(example.values())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            flat,
            inputs,
            path,
            input_names=list(example),
            output_names=list(flat.named(inputs)),
            dynamic_axes=free,
            dynamo=dynamo,
            opset_version=18,
            verbose=False,
        )
    return path
