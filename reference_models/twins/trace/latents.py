"""How the latents reach the transformer, and how the condition joins them."""

import math
from itertools import pairwise
from typing import Literal

import torch

from adapterkit.calls import Evaluation
from adapterkit.reference_models.twins.profile import Concat, Latents
from adapterkit.reference_models.twins.trace.lab import HEIGHT, STEPS, WIDTH, Failed, Lab, Run, Step, Unsupported, same

LAYOUTS: dict[int, Literal["tokens", "image", "video"]] = {3: "tokens", 4: "image", 5: "video"}
MAX_IMAGES = 3


def trace_latents(lab: Lab) -> tuple[Latents, Concat | None]:
    run = lab.run()
    _check_euler_steps(run)
    sample, (name, given) = run.steps[0].sample, next(iter(run.first.items()))
    layout = LAYOUTS.get(sample.ndim)
    if layout is None or (layout != "video" and "num_frames" in lab.arguments()):
        raise Unsupported(f"keeps its latents in a layout of its own, of shape {tuple(sample.shape)}")
    if layout == "tokens":
        channels, patch, pixels = sample.shape[2], 1, math.sqrt(HEIGHT * WIDTH / sample.shape[1])
    else:
        config = lab.pipeline.transformer.config
        patch = int(torch.tensor(config.get("patch_size") or config.get("all_patch_size") or 1).flatten()[-1])
        channels, pixels = sample.shape[1], HEIGHT / sample.shape[-2] * patch
    if not pixels.is_integer():
        raise Unsupported(f"packs {HEIGHT}x{WIDTH} pixels into latents of shape {tuple(sample.shape)}, not a grid")
    latents = Latents(
        argument=name,
        layout=layout,
        channels=channels,
        token_pixels=int(pixels),
        patch=patch,
        as_list=isinstance(given, list),
        frame_axis=layout == "image" and given[0].ndim == 4,
    )
    concat = _find_concat(run.steps, latents)
    if concat and not lab.images:
        raise Unsupported("joins the latents with a tensor that does not come from a condition image")
    if concat and (latents.as_list or latents.frame_axis):
        raise Unsupported("joins a condition to latents that it also reshapes for the transformer")
    return latents, concat


def _check_euler_steps(run: Run) -> None:
    if len(run.steps) != STEPS:
        raise Unsupported(f"takes {len(run.steps)} steps when asked for {STEPS}, as img2img and chunked sampling do")
    for step, (sigma, following) in zip(run.steps, pairwise(run.sigmas), strict=False):
        if not same(step.sample + (following - sigma) * step.velocity, step.result):
            raise Unsupported("steps by another rule than Euler's")
    if not all(same(step.result, following.sample) for step, following in pairwise(run.steps)):
        raise Unsupported("changes the latents between steps, as inpainting with a mask does")


def _find_concat(steps: list[Step], latents: Latents) -> Concat | None:
    inputs = [_without_frame_axis(step.branches[0].latent_input, latents) for step in steps]
    samples = [step.sample[0] for step in steps]
    if same(samples, inputs):
        return None
    longer = [axis for axis, size in enumerate(samples[0].shape) if inputs[0].shape[axis : axis + 1] > (size,)]
    for axis, first in ((axis, first) for axis in longer for first in (False, True)):
        size = samples[0].shape[axis]
        parts = [given.tensor_split([-size if first else size], axis) for given in inputs]
        targets, conditions = [part[first] for part in parts], [part[not first] for part in parts]
        if same(samples, targets):
            if not all(same(conditions[0], condition) for condition in conditions):
                raise Unsupported("changes the condition latents from step to step")
            return Concat(axis=axis + 1, first=first, cropped=steps[0].branches[0].output.shape[axis] > size)
    raise Unsupported("scales, blends or reorders the latents before the transformer gets them")


def _without_frame_axis(tensor: torch.Tensor, latents: Latents) -> torch.Tensor:
    return tensor.squeeze(1) if latents.frame_axis else tensor


def prediction(branch: Evaluation, step: Step, latents: Latents, concat: Concat | None) -> torch.Tensor:
    """The part of the transformer's output that is about the target."""
    output = _without_frame_axis(branch.output, latents)
    if concat and concat.cropped:
        size = step.sample.shape[concat.axis]
        return output.narrow(concat.axis - 1, -size if concat.first else 0, size)
    return output


def size_follows_image(lab: Lab) -> bool:
    return bool(lab.images) and lab.run(height=96, width=96).steps[0].sample.shape == lab.run().steps[0].sample.shape


def count_images(lab: Lab) -> int:
    """How many condition images one sample may have."""
    if not lab.images:
        return 0
    try:
        one, several = lab.run().steps[0], lab.run(images=lab.images * MAX_IMAGES).steps[0]
    except Failed:
        return 1
    is_longer = several.branches[0].latent_input.numel() > one.branches[0].latent_input.numel()
    return MAX_IMAGES if is_longer and len(several.branches) == 1 else 1
