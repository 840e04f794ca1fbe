"""The settings that Keras 2 and 3 write for their own layers.

A `.h5` file names a class without its module, so only these tell a user's `Dense` from Keras's.
"""

import re

from netident.formats.keras.description import Description

_OF_ANY_LAYER = re.compile(
    r"name|trainable|dtype|dynamic|(batch_)?input_(shape|dim)|\w+_(initializer|regularizer|constraint)"
)
_LORA = "lora_rank lora_alpha"
_SETTINGS = {
    "Dense": ("units activation use_bias", f"{_LORA} quantization_config"),
    "Conv": (
        "strides padding dilation_rate activation use_bias",
        f"filters kernel_size data_format groups rank {_LORA}",
    ),
    "AveragePooling": ("pool_size strides padding", "data_format"),
    "GlobalAveragePooling": ("", "data_format keepdims"),
    "ZeroPadding": ("padding", "data_format"),
    "Cropping": ("cropping", "data_format"),
    "BatchNormalization": (
        "axis epsilon center scale",
        "momentum synchronized renorm renorm_clipping renorm_momentum virtual_batch_size",
    ),
    "Normalization": ("axis", "mean variance invert"),
    "Rescaling": ("scale offset", ""),
    "Activation": ("activation", ""),
    "ReLU": ("max_value", "negative_slope threshold"),
    "LeakyReLU": ("", "alpha negative_slope"),
    "PReLU": ("shared_axes", ""),
    "ELU": ("alpha", ""),
    "Softmax": ("axis", "robust_masking"),
    "Flatten": ("", "data_format"),
    "Reshape": ("target_shape", ""),
    "Permute": ("dims", ""),
    "Concatenate": ("axis", ""),
    "GaussianNoise": ("stddev", "seed rng_type"),
    "ActivityRegularization": ("l1 l2", ""),
    **dict.fromkeys(
        ("Dropout", "AlphaDropout", "GaussianDropout", "SpatialDropout"),
        ("rate", "seed noise_shape rng_type data_format"),
    ),
}
"""For each kind, without its rank: those that every version writes, and those that some do."""


def foreign_trait(kind: str, config: Description) -> str | None:
    """What shows that a layer is not Keras's own of this name, if anything does."""
    always, sometimes = map(str.split, _SETTINGS.get(re.sub(r"\dD$", "", kind), ("", "")))
    for key, value in config.items():
        # Keras 3 records the default, True, only for a class with no constructor of its own.
        is_chosen = key == "autocast" and value is False
        if not (key in (*always, *sometimes) or _OF_ANY_LAYER.fullmatch(key) or is_chosen):
            return f'it has a setting "{key}"'
    return next((f'it lacks the setting "{key}"' for key in always if key not in config), None)
