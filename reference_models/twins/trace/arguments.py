"""Explain each argument of the transformer by what it changes with."""

import inspect
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch

from adapterkit.calls import IGNORED_ARGUMENTS, MASK_SUFFIX
from adapterkit.reference_models.twins.profile import Argument, Constant, Timestep
from adapterkit.reference_models.twins.trace.lab import HEIGHT, OTHER_PROMPT, WIDTH, Lab, Run, Unsupported, same

LONGEST_TIMESTEP = 1000


@dataclass(frozen=True)
class Text:
    """The argument that takes the prompt's embeddings."""

    argument: str
    mask_argument: str | None
    as_list: bool
    fixed_length: int | None
    sees_images: bool


def trace_timestep(lab: Lab) -> Timestep:
    steps = lab.run().steps
    _, *names = steps[0].calls[0].arguments
    series = {name: [step.calls[0].arguments[name] for step in steps] for name in names}
    moving = [name for name, values in series.items() if not all(same(values[0], value) for value in values)]
    if len(moving) != 1:
        raise Unsupported(f"changes {' and '.join(moving) or 'no argument'} from step to step, not just one timestep")
    [name] = moving
    if not all(torch.is_tensor(value) and value.shape == (1,) for value in series[name]):
        raise Unsupported(f"passes more than one {name} for each sample (per-token timesteps, expand_timesteps)")
    given, timesteps = torch.cat(series[name]).double(), torch.stack([step.timestep for step in steps]).double()
    for counts_up in (False, True):
        values = LONGEST_TIMESTEP - timesteps if counts_up else timesteps
        divisor = float(f"{values[1] / given[1]:.6g}")
        if divisor > 0 and same(given, values / divisor):
            return Timestep(argument=name, divisor=divisor, counts_up=counts_up)
    raise Unsupported(f"passes a {name} that is no multiple of t or of 1000 - t")


def trace_text(lab: Lab) -> Text:
    plain, other = lab.run().first, lab.run(prompt=OTHER_PROMPT).first
    names = [name for name, value in plain.items() if _is_sequence(value) and not same(value, other[name])]
    if not names:
        raise Unsupported("gives the transformer no sequence of prompt embeddings")
    name = names[0]
    length, as_list = len(plain[name][0]), isinstance(plain[name], list)
    is_fixed = length == len(other[name][0])
    mask = None if is_fixed or as_list else _find_mask(lab, name)
    sees_images = bool(lab.images) and not same(plain[name], _with_other_image(lab).first[name])
    return Text(name, mask, as_list, length if is_fixed else None, sees_images)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        value = value[0][None]
    return isinstance(value, torch.Tensor) and value.ndim == 3 and value.is_floating_point()


def _find_mask(lab: Lab, text: str) -> str:
    """The argument that makes the transformer overlook padding. Pipelines leave it out when there is none."""
    call, transformer = lab.run().steps[0].calls[0], lab.pipeline.transformer
    embeds = call.arguments[text]
    padded = torch.cat([embeds, embeds.flip(-1)], dim=1)
    mask = (torch.arange(padded.shape[1]) < embeds.shape[1]).long()[None]
    for name in inspect.signature(transformer.forward).parameters:
        if name.endswith(MASK_SUFFIX):
            kept = {key: value for key, value in call.arguments.items() if key not in IGNORED_ARGUMENTS}
            with torch.no_grad():
                if same(call.output, transformer(**{**kept, text: padded, name: mask})[0]):
                    return name
    raise Unsupported("has prompts of varying length, but no mask argument that would let training pad them")


def find_guidance_argument(lab: Lab) -> str | None:
    if "guidance_scale" not in lab.arguments():
        return None
    branch = lab.run(guidance_scale=2.5).steps[0].branches[0]
    return next((name for name, value in branch.arguments.items() if same(torch.tensor(2.5), value)), None)


def trace_others(lab: Lab, explained: Collection[str | None]) -> tuple[tuple[Argument, ...], dict[str, Constant]]:
    """The arguments that the rollout must record, and the plain values that never change."""
    plain, by_prompt = lab.run().first, lab.run(prompt=OTHER_PROMPT).first
    by_image = _with_other_image(lab).first if lab.images else plain
    by_setting = [lab.run(height=96, width=96, num_inference_steps=4).first, lab.run(guidance_scale=2.5).first]
    parameters = inspect.signature(lab.pipeline.transformer.forward).parameters
    recorded, constants = [], {}
    for name, value in plain.items():
        is_default = name in parameters and same(parameters[name].default, value)
        is_derived = name in IGNORED_ARGUMENTS and isinstance(value, list)
        if name in explained or is_derived or value is None or same({}, value):
            continue
        if isinstance(value, Constant):
            if any(other.get(name) != value for other in (by_prompt, by_image, *by_setting)):
                raise Unsupported(f"passes {name} as a plain value that changes with the request")
            if not is_default:
                constants[name] = value
            continue
        follows: Literal["prompt", "size", "condition"] = "size" if same(value, by_image[name]) else "condition"
        form = _form(name, value)
        if not same(value, by_prompt[name]):
            follows = "prompt"
            if form != "batched" or value.shape != by_prompt[name].shape:
                raise Unsupported(f"passes {name}, whose size changes with the prompt (a second text stream)")
        positions = name.endswith("_ids") and form != "list" and same(value, value.long())
        recorded.append(Argument(name=name, follows=follows, form=form, positions=positions))
    return tuple(recorded), constants


def _with_other_image(lab: Lab) -> Run:
    return lab.run(images=((WIDTH, HEIGHT),))


def _form(name: str, value: Any) -> Literal["batched", "shared", "list"]:
    if isinstance(value, torch.Tensor) and value.shape[:1] == (1,):
        return "batched"
    if isinstance(value, torch.Tensor) and value.ndim == 2:
        return "shared"
    if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], torch.Tensor):
        return "list"
    raise Unsupported(f"passes {name} as a {type(value).__name__} that cannot travel with the samples to training")
