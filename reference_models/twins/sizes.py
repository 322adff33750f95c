"""Shrink the configs of a checkpoint's models together, by what their keys are called and which values agree.

Depth and width go. Whatever a pipeline computes with stays: channels, patch sizes, stages, statistics and flags.
"""

import re
from collections.abc import Mapping
from itertools import combinations
from typing import Any

Config = dict[str, Any]

HEADS = 2
WIDTH = 32
# Pipelines pad the outputs of their lesser encoders, side by side, to the width of the main one.
LESSER_WIDTH = 12
LAYERS = 2
# The last layer, the one before it and the first all differ.
ENCODER_LAYERS = 3
CHANNELS = 8
POSITION_GRID = 64
MOST_STACKED_LAYERS = 4

# The first pattern that matches a whole key gives its role.
ROLES = {
    "kv_heads": r".*(kv|key_value)_heads",
    "heads": r"(.*_)?n?heads?",
    "head_size": r"(.*_)?head_(dim|size)|d_kv|d_head|dim_head",
    "feed_forward": r"(.*_)?(intermediate|ffn?|mlp|feed_?forward)(_hidden)?_(size|dim|width)|d_ff|dim_feedforward",
    "width": r"(hidden|inner|model|embed|embedding)_(size|dim|width)|hidden|dim|width|d_model|n_embd"
    r"|(caption_)?projection_dim|added_kv_proj_dim|out_hidden_size",
    "blocks_per_stage": r"(.*_)?(layers_per_block|num_res_blocks)",
    "layer_numbers": r"dual_attention_layers|.*_(block|layer)_(indexes|indices|ids)",
    "layers": r"(.*_)?(depth|layers|blocks)|n_layer|depth_.*",
    "rotary_axes": r"axes_dims?(_rope)?|rope_axes(_dims?)?|rope_dim_list",
    "rotary_pairs": r"mrope_section",
    "channels": r"(.*_)?(block_out_channels|base_dim|base_channels)",
    "channel_factors": r"(dim|ch)_mult",
    "norm_groups": r"norm_num_groups",
    "position_grid": r"pos_embed_max_size",
    "kept": r"(in|out|input|output)_(channels|dim)|channels|.*(latent|patch|sample|max|len|theta|freq|time|scale).*",
    "text_width": r"(joint_attention|cross_attention|context|caption|cap_feat|text|txt)(_embed)?_(dim|channels|width)",
}


def role_of(key: str) -> str | None:
    return next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, key)), None)


def width_of(config: Config) -> int:
    """The width of a model's hidden states, or 0 if its config does not say."""
    text = config.get("text_config")
    sizes: dict[str | None, int] = {}
    for key, value in (text if isinstance(text, dict) else config).items():
        if type(value) is int and "proj" not in key:
            sizes.setdefault(role_of(key), value)
    return sizes.get("width") or sizes.get("heads", 0) * sizes.get("head_size", 0)


def shrink_configs(encoders: Mapping[str, Config], others: Mapping[str, Config]) -> dict[str, Config]:
    """`encoders` make the features that the `others` (transformers, autoencoders) take in."""
    widest = max(map(width_of, encoders.values()), default=0)
    widths = {name: WIDTH if width_of(config) == widest else LESSER_WIDTH for name, config in encoders.items()}
    single = {
        size: widths[name]
        for name, config in encoders.items()
        for size in (config.get("projection_dim"), width_of(config))
    }
    paired = {
        width_of(encoders[first]) + width_of(encoders[second]): widths[first] + widths[second]
        for first, second in combinations(encoders, 2)
    }
    stacked = {widest * count: WIDTH * count for count in range(2, MOST_STACKED_LAYERS + 1)}
    features = {size: small for size, small in (stacked | paired | single).items() if size}

    # A transformer that takes several layers side by side has a pipeline that picks them by number.
    picks_layers = any(
        role_of(key) == "text_width" and type(value) is int and value in stacked and value not in single
        for config in others.values()
        for key, value in config.items()
    )
    shrunk = {name: _shrink(config, WIDTH, LAYERS, features) for name, config in others.items()}
    for name, config in encoders.items():
        keeps_depth = picks_layers and widths[name] == WIDTH
        shrunk[name] = _shrink(config, widths[name], None if keeps_depth else ENCODER_LAYERS, {})
    return shrunk


def _shrink(config: Config, width: int, layers: int | None, features: Mapping[int, int]) -> Config:
    shrunk: Config = {}
    for key, value in config.items():
        if isinstance(value, dict):
            shrunk[key] = _shrink(value, width, LAYERS if key == "vision_config" else layers, features)
        elif type(value) is int:
            shrunk[key] = _shrink_number(role_of(str(key)), value, width, layers, features)
        elif isinstance(value, list | tuple) and value and all(type(item) is int for item in value):
            shrunk[key] = _shrink_numbers(role_of(str(key)), list(value), width)
        else:
            shrunk[key] = value
    return shrunk


def _shrink_number(role: str | None, value: int, width: int, layers: int | None, features: Mapping[int, int]) -> int:
    if value <= 0:
        return value
    sizes = {
        "kv_heads": HEADS,
        "heads": HEADS,
        "head_size": width // HEADS,
        "feed_forward": 2 * width,
        "width": width,
        "blocks_per_stage": 1,
        "layers": min(value, layers or value),
        "channels": CHANNELS,
        "norm_groups": 2,
        "position_grid": min(value, POSITION_GRID),
        "text_width": features.get(value, width),
        None: features.get(value, value),
    }
    return sizes.get(role, value)


def _shrink_numbers(role: str | None, values: list[int], width: int) -> list[int]:
    pairs = [(width // HEADS // 2 + axis) // len(values) for axis in range(len(values))]
    sizes: dict[str | None, list[int]] = {
        # Only the first layer stays special, so that a twin has a layer of each kind.
        "layer_numbers": [0],
        "rotary_axes": [2 * count for count in pairs],
        "rotary_pairs": pairs,
        "blocks_per_stage": [1] * len(values),
        "channels": [CHANNELS] * len(values),
        "channel_factors": [1] * len(values),
    }
    return sizes.get(role, values)
