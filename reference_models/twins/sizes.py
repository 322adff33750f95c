"""Shrink the configs of a checkpoint's models together, by what their keys are called and which values agree.

Depth and width go. Whatever a pipeline computes with stays: channels, patch sizes, stages, statistics and flags.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

Config = dict[str, Any]

HEADS = 2
# Heads of 24 split evenly into three or four rotary axes. At 16, diffusers and vLLM-Omni split them differently.
WIDTH = 48
# Pipelines pad the outputs of their lesser encoders, side by side, to the width of the main one.
LESSER_WIDTH = 16
LAYERS = 2
# So that the first layer, the last and the one before it all differ.
ENCODER_LAYERS = 3
CHANNELS = 8
# For an autoencoder whose code, not its config, says how channels are grouped.
GROUPED_CHANNELS = 64
POSITION_GRID = 64
MOST_STACKED_LAYERS = 4
# A checkpoint within all of these keeps its sizes.
SMALL = {"width": 128, "feature_width": 512, "feed_forward": 512, "layers": 4, "channels": 64, "position_grid": 192}

# The first pattern that matches a whole key gives its role.
ROLES = {
    "heads": r"(.*_)?n?heads?",
    "head_size": r"(.*_)?(head_dim|head_size|dim_head)|d_kv|d_head",
    "feed_forward": r"(.*_)?(intermediate|ffn?|mlp|feed_?forward)(_hidden)?_(size|dim|width)|d_ff|dim_feedforward",
    "feature_width": r"(.*_)?(joint_attention|cross_attention|context|caption|cap|prompt|text|txt)"
    r"(_(in|embed|feat|feature|encoder|hidden))?_(dim|channels|width|features|size)|.*_hidden_(size|dim)",
    "width": r"(hidden|inner|model|embed|embedding)(_(size|dim|width|features))?|dim|width|d_model|n_embd",
    "inner_width": r"(caption_)?projection_dim|added_kv_proj_dim",
    "blocks_per_stage": r"(.*_)?(layers_per_block|num_res_blocks)",
    "layers": r"(.*_)?(depth|layers|blocks|(block|layer)_(indexes|indices|ids))|n_layer|depth_.*",
    "rotary_axes": r"axes_dims?(_rope)?|rope_(axes|axes_dims?|dims?|dim_list)",
    "rotary_pairs": r"mrope_section",
    "channels": r"(.*_)?(block_out_channels|base_dim|base_channels)|ch",
    "channel_factors": r"(dim|ch)_mult",
    "norm_groups": r"norm_num_groups",
    "position_grid": r"pos_embed_max_size",
    "kept": r"(in|out|input|output)_(channels|dim|features)|channels|z_dim"
    r"|.*(latent|patch|sample|max|len|theta|freq|time|scale).*",
}
# These describe the original's weights, or follow from its depth.
STALE_KEYS = frozenset({"_name_or_path", "quantization_config", "dtype", "torch_dtype", "layer_types", "auto_map"})


@dataclass(frozen=True)
class _Target:
    width: int
    layers: int | None
    """None keeps the depth."""
    channels: int = CHANNELS
    features: Mapping[Any, int] = field(default_factory=dict)
    """The new value of each width that one model shares with another."""


def role_of(key: object) -> str:
    return next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, str(key))), "unknown")


def without_stale_keys(config: Config) -> Config:
    return {
        key: without_stale_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in STALE_KEYS
    }


def width_of(config: Config) -> int:
    """The width of a model's hidden states, or 0 if its config does not say."""
    text = config.get("text_config")
    sizes: dict[str, int] = {}
    for key, value in (text if isinstance(text, dict) else config).items():
        if type(value) is int:
            sizes.setdefault(role_of(key), value)
    return sizes.get("width") or sizes.get("heads", 0) * sizes.get("head_size", 0)


def shrink_configs(encoders: Mapping[str, Config], others: Mapping[str, Config]) -> dict[str, Config]:
    """`encoders` make the features that the `others` (transformers, autoencoders) take in."""
    if all(map(_is_small, others.values())) and all(_is_small(each, deep=True) for each in encoders.values()):
        return {**others, **encoders}
    old = {name: width_of(config) for name, config in encoders.items()}
    widest = max(old.values(), default=0)
    new = {name: WIDTH if width == widest else LESSER_WIDTH for name, width in old.items()}

    # The ways in which a pipeline makes one feature from its encoders' outputs, each as old width: new width.
    single = {size: new[name] for name in old for size in (encoders[name].get("projection_dim"), old[name])}
    paired = {old[first] + old[second]: new[first] + new[second] for first, second in combinations(old, 2)}
    stacked = {widest * count: WIDTH * count for count in range(2, MOST_STACKED_LAYERS + 1)}

    # A transformer that takes several layers side by side has a pipeline that picks them by number.
    picks_layers = any(
        role_of(key) in ("feature_width", "unknown") and type(value) is int and value in stacked
        for config in others.values()
        for key, value in config.items()
    )
    shrunk = {}
    for name, config in others.items():
        channels = CHANNELS if {"norm_num_groups", "base_dim"} & config.keys() else GROUPED_CHANNELS
        features = {width_of(config): WIDTH} | stacked | paired | single
        shrunk[name] = _shrink(config, _Target(WIDTH, LAYERS, channels, features))
    for name, config in encoders.items():
        keeps_depth = picks_layers and old[name] == widest
        shrunk[name] = _shrink(config, _Target(new[name], None if keeps_depth else ENCODER_LAYERS))
    return shrunk


def _is_small(config: Config, deep: bool = False) -> bool:
    for key, value in config.items():
        role = role_of(key)
        if isinstance(value, dict) and not _is_small(value, deep):
            return False
        numbers = [item for item in (value if isinstance(value, list | tuple) else [value]) if type(item) is int]
        if role in SMALL and not (deep and role == "layers") and max(numbers, default=0) > SMALL[role]:
            return False
    return width_of(config) <= SMALL["width"]


def _shrink(config: Config, target: _Target) -> Config:
    shrunk = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            shrunk[key] = _shrink(value, replace(target, layers=LAYERS) if key == "vision_config" else target)
        elif type(value) is int and value > 0:
            shrunk[key] = _shrink_number(role_of(key), value, target)
        elif isinstance(value, list | tuple) and value and all(type(item) is int for item in value):
            shrunk[key] = _shrink_numbers(role_of(key), list(value), target)
    return shrunk


def _shrink_number(role: str, value: int, target: _Target) -> int:
    sizes = {
        "heads": HEADS,
        "head_size": target.width // HEADS,
        "feed_forward": 2 * target.width,
        "feature_width": target.features.get(value, target.width),
        "width": target.width,
        "inner_width": target.width,
        # Decoders add one block to this count, and encoders keep those of their middle stage.
        "blocks_per_stage": 0 if target.channels == CHANNELS else 1,
        "layers": min(value, target.layers or value),
        "channels": target.channels,
        "norm_groups": 2,
        "position_grid": min(value, POSITION_GRID),
        "unknown": target.features.get(value, value),
    }
    return sizes.get(role, value)


def _shrink_numbers(role: str, values: list[int], target: _Target) -> list[int]:
    count = len(values)
    rotary_pairs = [(target.width // HEADS // 2 + axis) // count for axis in range(count)]
    sizes = {
        # The numbers of the special layers. Only the first stays so, which leaves a twin one layer of each kind.
        "layers": [0],
        "rotary_axes": [2 * pairs for pairs in rotary_pairs],
        "rotary_pairs": rotary_pairs,
        "blocks_per_stage": [1] * count,
        "channels": [target.channels] * count,
        "channel_factors": [1] * count,
    }
    return sizes.get(role, values)
