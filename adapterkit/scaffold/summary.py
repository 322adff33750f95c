"""A profile in a few lines of plain words."""

from adapterkit.reference_models.twins.profile import Profile

RESCALES = {"none": "", "match_norm": ", each token rescaled to the norm of p", "cap_norm": ", capped at the norm of p"}


def summary(profile: Profile) -> list[str]:
    latents, timestep, schedule = profile.latents, profile.timestep, profile.schedule
    time = "(1000 - t)" if timestep.counts_up else "t"
    fixups = profile.fixups.model_dump(exclude_defaults=True)
    rows = {
        "pipeline": profile.pipeline,
        "rollout": profile.rollout_base,
        "latents": f"{latents.layout}, {latents.channels} channels, {latents.token_pixels} pixels to a token's side",
        "timestep": f"{time} / {timestep.divisor:g}",
        "sign": "the prediction is negated" if profile.negated else "the prediction is used as it is",
        "CFG": _cfg(profile),
        "guidance": profile.guidance_argument and f"guidance_scale is passed as `{profile.guidance_argument}`",
        "condition": _condition(profile),
        "recorded": ", ".join(argument.name for argument in profile.arguments),
        "sigmas": f"{'evenly spaced' if schedule.sigmas == 'linear' else 'from the scheduler'}; mu: {schedule.mu}",
        "prompt": "token ids of " + (", ".join(profile.recipe.extra_tokenizers) or "the main tokenizer"),
        "LoRA": ", ".join(profile.recipe.lora_targets),
        "fix-ups": ", ".join(fixups),
    }
    return [f"  {name:<10} {value}" for name, value in rows.items() if value]


def _cfg(profile: Profile) -> str:
    if (cfg := profile.cfg) is None:
        return "none"
    return f"{cfg.anchor[0]} + s(p - n){RESCALES[cfg.rescale]}, when {cfg.knob} > {cfg.threshold}"


def _condition(profile: Profile) -> str:
    if not profile.takes_images:
        return "none"
    images = "one image" if profile.recipe.max_images == 1 else f"up to {profile.recipe.max_images} images"
    if (concat := profile.concat) is None:
        return f"{images}, through arguments of its own"
    place = f"{'before' if concat.first else 'after'} the target on axis {concat.axis}"
    return f"{images}, {place}{'; the prediction is cropped' if concat.cropped else ''}"
