"""What turns classifier-free guidance on, and how the transformer's outputs become the scheduler's velocity."""

from dataclasses import replace
from itertools import product
from typing import Any, Literal

import torch

from adapterkit.reference_models.twins.profile import Cfg, Concat, Latents
from adapterkit.reference_models.twins.trace.lab import OTHER_PROMPT, Failed, Lab, Run, Unsupported, same
from adapterkit.reference_models.twins.trace.latents import prediction

Knob = Literal["true_cfg_scale", "guidance_scale"]
KNOBS: tuple[Knob, ...] = ("true_cfg_scale", "guidance_scale")
SCALES = (1.1, 3.0, 9.0)


def guided(lab: Lab, knob: Knob, scale: float = SCALES[1], negative_prompt: str | None = OTHER_PROMPT) -> Run:
    changes: dict[str, Any] = {knob: scale}
    return lab.run(negative_prompt=negative_prompt, **changes)


def find_knob(lab: Lab) -> tuple[Knob | None, Literal[0, 1]]:
    """Return the knob and the value above which it turns CFG on, and leave the lab's plain run with CFG off."""
    threshold: Literal[0, 1] = 1
    if _branches(lab.run(negative_prompt=OTHER_PROMPT)) > 1:
        lab.sampling, threshold = replace(lab.sampling, true_cfg_scale=0.0, guidance_scale=0.0), 0
        if (count := _branches(lab.run(negative_prompt=OTHER_PROMPT))) > 1:
            raise Unsupported(f"evaluates the transformer {count} times in a step even with guidance off")
    counts = {knob: _branches(guided(lab, knob)) for knob in KNOBS if knob in lab.arguments()}
    if max(counts.values(), default=1) > 2:
        raise Unsupported(f"has guidance with {max(counts.values())} branches")
    knobs = [knob for knob, count in counts.items() if count == 2]
    if len(knobs) > 1:
        raise Unsupported("has two guidance scales that each turn CFG on")
    return (knobs[0] if knobs else None), threshold


def _branches(run: Run) -> int:
    counts = {len(step.branches) for step in run.steps}
    if len(counts) > 1:
        raise Unsupported("applies CFG in some steps only (a guidance interval)")
    return counts.pop()


def trace_velocity(
    lab: Lab, latents: Latents, concat: Concat | None, text: str, knob: Knob | None, threshold: Literal[0, 1]
) -> tuple[bool, Cfg | None]:
    """Whether the output is negated, and the CFG rule."""
    steps = lab.run().steps
    outputs = [prediction(step.branches[0], step, latents, concat) for step in steps]
    velocities = [step.velocity[0] for step in steps]
    sign = next((sign for sign in (1, -1) if same(velocities, [sign * output for output in outputs])), None)
    if sign is None:
        raise Unsupported("transforms the prediction before the step by more than a crop and a sign")
    if knob is None:
        return sign < 0, None
    observed = []
    for scale in SCALES if threshold else (0.5, *SCALES):
        if _branches(run := guided(lab, knob, scale)) != 2:
            raise Unsupported(f"keeps CFG off at {knob}={scale}")
        for step in run.steps:
            branches = sorted(
                step.branches, key=lambda branch: not same(_text(lab.run(), text), branch.arguments[text])
            )
            if not same(branches[0].latent_input, branches[1].latent_input):
                raise Unsupported("gives the negative CFG branch other latents or another condition than the positive")
            positive, negative = (prediction(branch, step, latents, concat) for branch in branches)
            observed.append((sign * step.velocity[0], (positive, negative, scale)))
    for anchor, rescale in product(("negative", "positive"), ("none", "match_norm", "cap_norm")):
        cfg = Cfg.model_validate({"knob": knob, "threshold": threshold, "anchor": anchor, "rescale": rescale})
        if all(same(velocity, _combine(cfg, *inputs)) for velocity, inputs in observed):
            return sign < 0, cfg
    raise Unsupported(
        "has a CFG rule other than n + s(p - n) or p + s(p - n), with each token's norm left alone, matched to p's "
        "or capped at p's"
    )


def _combine(cfg: Cfg, positive: torch.Tensor, negative: torch.Tensor, scale: float) -> torch.Tensor:
    velocity = (positive if cfg.anchor == "positive" else negative) + scale * (positive - negative)
    ratio: torch.Tensor = positive.norm(dim=-1, keepdim=True) / velocity.norm(dim=-1, keepdim=True)
    return (
        velocity if cfg.rescale == "none" else velocity * (ratio.clamp(max=1) if cfg.rescale == "cap_norm" else ratio)
    )


def find_default_negative(lab: Lab, text: str, knob: Knob) -> str | None:
    """The negative prompt that the pipeline takes when it is given none."""
    try:
        default = guided(lab, knob, negative_prompt=None).steps[0].branches
    except Failed:
        return None
    for candidate in ("", " ", lab.defaults.get("negative_prompt")) if len(default) == 2 else ():
        if isinstance(candidate, str):
            branches = guided(lab, knob, negative_prompt=candidate).steps[0].branches
            if same([each.arguments[text] for each in default], [each.arguments[text] for each in branches]):
                return candidate
    return None


def _text(run: Run, name: str) -> Any:
    return run.steps[0].branches[0].arguments[name]
