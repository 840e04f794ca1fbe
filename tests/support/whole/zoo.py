"""Small random models of many architectures, and which of their weight axes move together."""

import re
from dataclasses import dataclass, field

import torch
import transformers

from tests.support.whole import handmade

VOCABULARY, POSITIONS, HEADS = 60, 48, 4


@dataclass(frozen=True)
class Units:
    """Neurons that can be reordered: the modules that compute them, and those that read them.

    `#` in a name stands for the same layer's prefix in all of them.

    Attributes:
        scaled: The producers over which a positive scale may be moved to the readers.
        groups: Move this many whole blocks, such as heads, in place of single neurons.
    """

    producers: str
    readers: str
    scaled: str = ""
    groups: int = 0

    def in_model(self, module):
        names, pattern = dict(module.named_modules()), self.readers.split()[0]
        for name in names:
            if found := re.fullmatch(re.escape(pattern).replace(r"\#", "(.*)"), name):
                prefix = found[1] if "#" in pattern else ""
                parts = (self.producers, self.readers, self.scaled)
                yield Units(*(part.replace("#", prefix) for part in parts), self.groups)


def attention(query, key, value, output, *, groups=HEADS):
    return Units(f"#{query} #{key} #{value}", f"#{output}", f"#{value}", groups)


@dataclass(frozen=True)
class Architecture:
    """How to build it, and what to change in it.

    Attributes:
        shapes: Of the inputs, by name. A name with `ids` in it holds tokens.
        settings: Changes to the configuration, each of which changes the function.
    """

    model: type | str
    shapes: dict
    units: tuple[Units, ...]
    config: dict = field(default_factory=dict)
    settings: tuple[dict, ...] = ()

    @property
    def is_pretrained_kind(self):
        return isinstance(self.model, str)

    def build(self, seed=0, **settings):
        if self.is_pretrained_kind:
            kind = getattr(transformers, self.model)
            module = kind(kind.config_class(**self.config | settings))
        else:
            module = self.model()
        return randomised(module.eval(), seed)

    def example(self):
        rng = torch.Generator().manual_seed(0)
        return {
            name: torch.randint(3, 40, shape, generator=rng)
            if "ids" in name
            else torch.randn(shape, generator=rng)
            for name, shape in self.shapes.items()
        }


def randomised(module, seed):
    """With weights of the sizes that training gives, and norms that are not the identity."""
    rng = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            is_statistic = name.endswith(("running_mean", "running_var"))
            if not (isinstance(tensor, torch.nn.Parameter) or is_statistic):
                continue
            noise = torch.randn(tensor.shape, generator=rng)
            if tensor.ndim > 1:
                fan_in = tensor.shape[-1] if "experts" in name else tensor[0].numel()
                tensor.copy_(noise / fan_in**0.5)
            elif name.endswith(("bias", "running_mean", "bias_ih", "bias_hh")):
                tensor.copy_(0.2 * noise)
            else:
                tensor.copy_((0.2 * noise).exp())
    return module.requires_grad_(False)


_TEXT = {"input_ids": (1, 7)}
_SEQ2SEQ = {"input_ids": (1, 7), "decoder_input_ids": (1, 5)}
_IMAGE = {"pixel_values": (1, 3, 16, 16)}
_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "intermediate_size": 48,
}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = _SIZES | _TOKENS | {"max_position_embeddings": POSITIONS}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "use_cache": False}
_BOTH = _TOKENS | {"d_model": 32, "decoder_start_token_id": 1, "use_cache": False}
for _side in ("encoder", "decoder"):
    _BOTH |= {f"{_side}_layers": 1, f"{_side}_attention_heads": HEADS, f"{_side}_ffn_dim": 48}

_GATED = (
    Units("#.gate_proj #.up_proj", "#.down_proj", "#.up_proj"),
    attention(".q_proj", ".k_proj", ".v_proj", ".o_proj", groups=2),
)
_BERT = (
    Units("#.intermediate.dense", "#.output.dense"),
    attention(".self.query", ".self.key", ".self.value", ".output.dense"),
)
_BART = (Units("#.fc1", "#.fc2"), attention(".q_proj", ".k_proj", ".v_proj", ".out_proj"))
_NORM = {"layer_norm_eps": 1e-3}
_RMS = {"rms_norm_eps": 1e-4}
_ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 9000.0}}

ZOO = {
    "lenet": Architecture(
        handmade.LeNet,
        {"x": (1, 1, 14, 14)},
        (Units("conv1", "conv2", "conv1"), Units("fc1", "fc2", "fc1")),
    ),
    "unet": Architecture(handmade.UNet, {"x": (1, 2, 8, 8)}, ()),
    "squeeze-excite": Architecture(
        handmade.SqueezeExcite, {"x": (1, 3, 8, 8)}, (Units("squeeze", "excite", "squeeze"),)
    ),
    "temporal": Architecture(
        handmade.Temporal,
        {"x": (1, 3, 12)},
        (Units("first norm", "second"), Units("second", "third", "second")),
    ),
    "volumetric": Architecture(
        handmade.Volumetric, {"x": (1, 1, 6, 6, 6)}, (Units("first slope", "second", "first"),)
    ),
    "two towers": Architecture(
        handmade.TwoTowers, {"ids": (1, 6), "features": (1, 5)}, (Units("fc1", "fc2", "fc1"),)
    ),
    "torch encoder": Architecture(
        handmade.Encoder, {"x": (1, 6, 16)}, (Units("#.linear1", "#.linear2"),)
    ),
    "recurrent": Architecture(handmade.Recurrent, {"x": (1, 3, 4)}, (Units("fc1", "fc2", "fc1"),)),
    "resnet": Architecture(
        "ResNetForImageClassification",
        _IMAGE,
        (
            Units(
                "#.layer.0.convolution #.layer.0.normalization",
                "#.layer.1.convolution",
                "#.layer.0.normalization",
            ),
        ),
        {"embedding_size": 8, "hidden_sizes": [8, 12], "depths": [1, 1], "layer_type": "basic"},
        ({"hidden_act": "leaky_relu"},),
    ),
    "convnext": Architecture(
        "ConvNextModel",
        _IMAGE,
        (Units("#.pwconv1", "#.pwconv2"),),
        {"hidden_sizes": [8, 12], "depths": [1, 1], "num_stages": 2, "image_size": 16},
        ({"hidden_act": "gelu_new"},),
    ),
    "vit": Architecture(
        "ViTModel",
        _IMAGE,
        (Units("#.fc1", "#.fc2"), attention(".q_proj", ".k_proj", ".v_proj", ".o_proj")),
        _SIZES | {"image_size": 16, "patch_size": 8},
        (_NORM, {"hidden_act": "quick_gelu"}),
    ),
    "bert": Architecture("BertModel", _TEXT, _BERT, _ENCODER, (_NORM, {"hidden_act": "gelu_new"})),
    "roberta": Architecture("RobertaModel", _TEXT, _BERT, _ENCODER, (_NORM,)),
    "distilbert": Architecture(
        "DistilBertModel",
        _TEXT,
        (Units("#.lin1", "#.lin2"), attention(".q_lin", ".k_lin", ".v_lin", ".out_lin")),
        _TOKENS
        | {
            "dim": 32,
            "n_layers": 2,
            "n_heads": HEADS,
            "hidden_dim": 48,
            "max_position_embeddings": POSITIONS,
        },
        ({"n_heads": 2},),
    ),
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        _TEXT,
        (Units("#.mlp.c_fc", "#.mlp.c_proj"),),
        _TOKENS
        | {
            "n_embd": 32,
            "n_layer": 2,
            "n_head": HEADS,
            "n_positions": POSITIONS,
            "use_cache": False,
        },
        ({"activation_function": "gelu"}, {"scale_attn_by_inverse_layer_idx": True}),
    ),
    "gpt-neox": Architecture(
        "GPTNeoXForCausalLM",
        _TEXT,
        (Units("#.dense_h_to_4h", "#.dense_4h_to_h"),),
        _ENCODER | {"use_cache": False},
        ({"use_parallel_residual": False}, _NORM),
    ),
    "opt": Architecture(
        "OPTForCausalLM",
        _TEXT,
        (Units("#.fc1", "#.fc2", "#.fc1"), _BART[1]),
        _ENCODER | {"ffn_dim": 48, "word_embed_proj_dim": 32, "use_cache": False},
        ({"activation_function": "gelu"},),
    ),
    "llama": Architecture("LlamaForCausalLM", _TEXT, _GATED, _DECODER, (_RMS, _ROTARY)),
    "mistral": Architecture(
        "MistralForCausalLM",
        _TEXT,
        _GATED,
        _DECODER | {"sliding_window": 20},
        ({"sliding_window": 24}, _RMS),
    ),
    "qwen2": Architecture("Qwen2ForCausalLM", _TEXT, _GATED, _DECODER, (_ROTARY,)),
    "gemma2": Architecture(
        "Gemma2ForCausalLM",
        _TEXT,
        _GATED,
        _DECODER | {"head_dim": 8, "sliding_window": 20, "query_pre_attn_scalar": 8},
        ({"final_logit_softcapping": 20.0}, {"sliding_window": 30}),
    ),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        _TEXT,
        _GATED[1:],
        _DECODER | {"num_local_experts": 6, "num_experts_per_tok": 2},
        ({"num_experts_per_tok": 3},),
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        _SEQ2SEQ,
        (
            Units("#.wi", "#.wo", "#.wi"),
            attention(
                ".EncDecAttention.q",
                ".EncDecAttention.k",
                ".EncDecAttention.v",
                ".EncDecAttention.o",
            ),
        ),
        _TOKENS
        | {
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 1,
            "num_heads": HEADS,
            "decoder_start_token_id": 0,
            "use_cache": False,
        },
        ({"relative_attention_max_distance": 64}, {"layer_norm_epsilon": 1e-3}),
    ),
    "bart": Architecture(
        "BartModel",
        _SEQ2SEQ,
        _BART,
        _BOTH | {"max_position_embeddings": POSITIONS},
        ({"scale_embedding": True},),
    ),
    "whisper": Architecture(
        "WhisperModel",
        {"input_features": (1, 8, 20), "decoder_input_ids": (1, 5)},
        (*_BART, Units("#.conv1", "#.conv2")),
        _BOTH
        | {
            "num_mel_bins": 8,
            "max_source_positions": 10,
            "max_target_positions": POSITIONS,
            "suppress_tokens": None,
            "begin_suppress_tokens": None,
        },
        ({"activation_function": "gelu_new"},),
    ),
}
