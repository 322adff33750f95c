"""Infer a pipeline's profile by experiment: run it on a twin, and explain everything that it did or refuse."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from adapterkit.errors import CannotRun
from adapterkit.records import Recipe
from adapterkit.reference_models.twins.classes import import_class
from adapterkit.reference_models.twins.profile import Profile, stored_profiles
from adapterkit.reference_models.twins.trace import arguments, guidance, latents, prompts, schedule
from adapterkit.reference_models.twins.trace.lab import FRAMES, Lab, Unsupported

# A twin shows neither the real size of a condition image, nor how many tokens that adds to the prompt.
USUAL_IMAGE_SIDE = 1024
ROOM_FOR_IMAGE_TOKENS = 2048
ATTENTION_PROJECTIONS = (*Recipe.lora_targets, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")


def trace_profile(twin: Path, pipeline: str, rollout_base: str, edit: bool | None = None) -> Profile:
    """`edit` chooses whether a pipeline that accepts an image gets one. Fix-ups come from the port's family."""
    related = _related_profiles(rollout_base)
    try:
        lab = Lab(twin, pipeline, edit=len(related) < 2 if edit is None else edit)
        fields = _traced_fields(lab)
    except Unsupported as error:
        raise CannotRun(f"adapterkit cannot express {pipeline}: it {error}") from error
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        # No list of refusals covers all that a stranger's pipeline may pass or return.
        raise CannotRun(f"adapterkit cannot follow what {pipeline} does ({type(error).__name__}: {error})") from error
    family = min(related, key=lambda each: each.takes_images != bool(lab.images), default=None)
    return _with_declared(Profile(pipeline=pipeline, rollout_base=rollout_base, **fields), family)


def _with_declared(profile: Profile, family: Profile | None) -> Profile:
    """Add what no trace shows, from the stored profiles with the same port or the same transformer."""
    recipe = profile.recipe
    if family and family.takes_images and recipe.max_prompt_embed_length == ROOM_FOR_IMAGE_TOKENS:
        recipe = dataclasses.replace(recipe, max_prompt_embed_length=family.recipe.max_prompt_embed_length)
    patches = (each.fixups.ulysses_patch for each in stored_profiles().values() if each.blocks == profile.blocks)
    fixups = (family or profile).fixups.model_copy(update={"ulysses_patch": next(patches, None)})
    return profile.model_copy(update={"recipe": recipe, "fixups": fixups})


def _related_profiles(rollout_base: str) -> list[Profile]:
    """The modes of the nearest family whose vLLM-Omni pipeline this one is, or derives from."""
    profiles = stored_profiles().values()
    ports, names = {profile.rollout_base for profile in profiles}, [rollout_base]
    if rollout_base not in ports:
        port = import_class(*rollout_base.split(":"))
        names = [f"{base.__module__}:{base.__name__}" for base in getattr(port, "__mro__", ())]
    nearest = next((name for name in names if name in ports), None)
    return [profile for profile in profiles if profile.rollout_base == nearest]


def _traced_fields(lab: Lab) -> dict[str, Any]:
    knob, threshold = guidance.find_knob(lab)
    layout, concat = latents.trace_latents(lab)
    timestep = arguments.trace_timestep(lab)
    text = arguments.trace_text(lab)
    guidance_argument = arguments.find_guidance_argument(lab)
    explained = {layout.argument, timestep.argument, text.argument, text.mask_argument, guidance_argument}
    others, constants = arguments.trace_others(lab, explained)
    if lab.images and not concat and all(argument.follows != "condition" for argument in others):
        raise Unsupported("gives the transformer no condition of its own: the image only sets the start or the prompt")
    negated, cfg = guidance.trace_velocity(lab, layout, concat, text.argument, knob, threshold)
    default_negative = guidance.find_default_negative(lab, text.argument, knob) if knob else None
    if cfg and default_negative is not None:
        cfg = cfg.model_copy(update={"has_default_negative": True})
    size_follows_image = latents.size_follows_image(lab)
    sigmas = schedule.trace_schedule(lab, layout.token_pixels, size_follows_image)
    prompt, recipe = prompts.trace_route(lab, text)
    blocks = _block_classes(lab.pipeline.transformer)
    reads_guidance_scale = knob == "guidance_scale" or guidance_argument is not None
    recipe = dataclasses.replace(
        recipe,
        min_images=len(lab.images),
        max_images=latents.count_images(lab),
        negative_prompt=(" " if knob else "") if default_negative is None else default_negative,
        true_cfg_scale=lab.defaults.get("true_cfg_scale") or 1.0,
        guidance_scale=lab.defaults.get("guidance_scale") if reads_guidance_scale else None,
        resolution=USUAL_IMAGE_SIDE if size_follows_image else Recipe.resolution,
        num_frames=FRAMES if layout.layout == "video" else 1,
        max_sequence_length=lab.sampling.max_sequence_length,
        max_prompt_embed_length=ROOM_FOR_IMAGE_TOKENS if text.sees_images else text.fixed_length,
        lora_targets=_lora_targets(lab.pipeline.transformer, blocks),
    )
    return {
        "call_arguments": tuple(lab.arguments(negative_prompt="")),
        "blocks": blocks,
        "latents": layout,
        "timestep": timestep,
        "negated": negated,
        "prompt": prompt,
        "guidance_argument": guidance_argument,
        "cfg": cfg,
        "concat": concat,
        "size_follows_image": size_follows_image,
        "arguments": others,
        "constants": constants,
        "schedule": sigmas,
        "recipe": recipe,
    }


def _block_classes(transformer: Any) -> tuple[str, ...]:
    lists = [child for child in transformer.children() if isinstance(child, torch.nn.ModuleList)]
    present = {type(module).__name__ for module in transformer.modules()}
    declared = [name for name in transformer._no_split_modules or transformer._repeated_blocks if name in present]
    return tuple(dict.fromkeys(declared or (type(block).__name__ for blocks in lists for block in blocks)))


def _lora_targets(transformer: torch.nn.Module, blocks: tuple[str, ...]) -> tuple[str, ...]:
    """The usual attention projections; in a model that has none, every linear layer of a block."""
    roots = [module for module in transformer.modules() if type(module).__name__ in blocks] or [transformer]
    layers = [name for root in roots for name, layer in root.named_modules() if type(layer) is torch.nn.Linear and name]
    usual = [each for each in ATTENTION_PROJECTIONS if any(f".{name}".endswith(f".{each}") for name in layers)]
    return tuple(usual or dict.fromkeys(layers))
