"""Find out by experiment what help a vLLM-Omni port needs, where it is not one that we know."""

import inspect
import re
import sys
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import PIL.Image
import torch
from vllm_omni.diffusion.request import OmniDiffusionRequest
from vllm_omni.inputs.data import OmniDiffusionSamplingParams

from adapterkit.errors import CannotRun
from adapterkit.hosts.vllm.engine import Engine
from adapterkit.reference_models.twins.areas import shrink_pixel_areas
from adapterkit.reference_models.twins.classes import import_class
from adapterkit.reference_models.twins.profile import Profile
from adapterkit.reference_models.twins.trace.lab import HEIGHT, OTHER_PROMPT, PROMPT, WIDTH, same

FORWARD_SETTINGS = ("output_type", "max_sequence_length")
USUAL_FUSED_LAYERS: dict[str, tuple[str, ...]] = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "add_kv_proj": ("add_q_proj", "add_k_proj", "add_v_proj"),
}


def with_port_fixups(profile: Profile, twin: Path) -> Profile:
    """Correct the fix-ups that the profile inherited from the port's family, if it has one."""
    port = import_class(*profile.rollout_base.split(":"))
    if not (isinstance(port, type) and issubclass(port, torch.nn.Module)):
        raise CannotRun(f"{profile.rollout_base} is not a vLLM-Omni pipeline")
    try:
        shrink_pixel_areas()
        engine = Engine(twin, port, "cpu", torch.float32)
        fixups = {
            "pre_process": _pre_process(port),
            "forward_arguments": tuple(x for x in FORWARD_SETTINGS if x in inspect.signature(port.forward).parameters),
            "undeclared_image_input": profile.takes_images and not getattr(port, "support_image_input", False),
            "attributes": {x: value for x, value in profile.fixups.attributes.items() if _has(engine.pipeline, x)},
        }
        profile = _with_lora_route(_with(profile, **fixups), engine.pipeline.transformer)
        return _with_sigma_spacing(_with_call_habits(profile, engine), engine)
    except CannotRun:
        raise
    except Exception as error:
        raise CannotRun(f"{profile.rollout_base} fails on a tiny twin ({type(error).__name__}: {error})") from error


def _with(profile: Profile, **fixups: Any) -> Profile:
    return profile.model_copy(update={"fixups": profile.fixups.model_copy(update=fixups)})


def _has(owner: object, path: str) -> bool:
    with suppress(AttributeError):
        attrgetter(path)(owner)
        return True
    return False


def _pre_process(port: type) -> str | None:
    """vLLM-Omni keeps the factory of a pipeline's pre-processing beside it, as a function of `od_config`."""
    for base in port.__mro__:
        for name, function in inspect.getmembers(sys.modules[base.__module__], inspect.isfunction):
            if re.search("pre_?process", name) and list(inspect.signature(function).parameters) == ["od_config"]:
                return f"{base.__module__}:{name}"
    return None


def _with_lora_route(profile: Profile, transformer: torch.nn.Module) -> Profile:
    def layers(target: str) -> list[torch.nn.Module]:
        return [layer for name, layer in transformer.named_modules() if f".{name}".endswith(f".{target}")]

    targets = profile.recipe.lora_targets
    renames = {name: name.removesuffix(".0") for name in targets if name.endswith(".0") and not layers(name)}
    plain = tuple(name for name in targets if any(type(x) is torch.nn.Linear for x in layers(renames.get(name, name))))
    is_declared = bool(getattr(transformer, "stacked_params_mapping", None))
    fused = {} if is_declared else profile.fixups.fused_layers or USUAL_FUSED_LAYERS
    return _with(
        profile,
        lora_renames=renames,
        plain_linears=tuple(renames.get(name, name) for name in plain),
        fused_layers={name: parts for name, parts in fused.items() if layers(name)},
    )


def _with_call_habits(profile: Profile, engine: Engine) -> Profile:
    try:
        positional, [plain] = _first_step(profile, engine, outputs=1)
    except (TypeError, AttributeError):
        if not profile.takes_images or profile.fixups.single_image:
            raise
        return _with_call_habits(_with(profile, single_image=True), engine)
    text, latent = profile.prompt.argument, profile.latents.argument
    if missing := {text, latent, profile.timestep.argument, *(each.name for each in profile.arguments)} - plain.keys():
        raise CannotRun(f"{profile.rollout_base} does not pass {', '.join(sorted(missing))} as diffusers does")
    profile = _with(profile, positional_arguments=positional)
    # A port that cannot draw several outputs at once is still of use: VeRL-Omni asks for one.
    with suppress(Exception):
        _, [several, *_] = _first_step(profile, engine, outputs=2)
        profile = _with(profile, unrepeated_prompt=len(several[text]) < len(several[latent]))
    if profile.cfg is None:
        return profile
    _, guided = _first_step(profile, engine, outputs=1, scale=3.0)
    length = len(plain[text][0])
    negative_first = not same(plain[text][0], guided[0][text][0][:length])
    return _with(profile, batched_cfg=len(guided) == 1, negative_first=negative_first)


def _with_sigma_spacing(profile: Profile, engine: Engine) -> Profile:
    if profile.schedule.sigmas != "linear":
        return profile
    scheduler = engine.pipeline.scheduler
    with patch.object(scheduler, "set_timesteps", autospec=True, side_effect=scheduler.set_timesteps) as asked:
        _first_step(profile, engine, outputs=1)
    return _with(profile, uneven_sigmas=asked.called and asked.call_args.kwargs.get("sigmas") is None)


def _first_step(
    profile: Profile, engine: Engine, outputs: int, scale: float | None = None
) -> tuple[tuple[str, ...], list[dict[str, Any]]]:
    """Send the port a request in text. Return the names of the positional arguments, and the first step's calls."""
    prompt: dict[str, Any] = {"prompt": PROMPT, "negative_prompt": OTHER_PROMPT if scale else None}
    if profile.takes_images:
        image = PIL.Image.new("RGB", (WIDTH, HEIGHT))
        prompt["multi_modal_data"] = {"image": image if profile.fixups.single_image else [image]}
    scales = {"true_cfg_scale": 1.0, "guidance_scale": 1.0}
    if profile.cfg:
        scales[profile.cfg.knob] = scale or float(profile.cfg.threshold)
    params = OmniDiffusionSamplingParams(
        height=HEIGHT,
        width=WIDTH,
        num_frames=profile.recipe.num_frames,
        num_inference_steps=2,
        num_outputs_per_prompt=outputs,
        max_sequence_length=profile.recipe.max_sequence_length,
        generator=torch.Generator(),
        output_type="latent",
        extra_args=dict(profile.fixups.extra_args),
        **scales,
    )
    request = OmniDiffusionRequest(prompt, params, "probe")
    if profile.fixups.pre_process:
        request = import_class(*profile.fixups.pre_process.split(":"))(engine.config)(request)
    transformer, calls = engine.pipeline.transformer, []
    names = tuple(inspect.signature(transformer.forward).parameters)
    with transformer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        engine.execute([request])
    first_step = calls[: len(calls) // 2]
    return names[: len(calls[0][0])], [dict(zip(names, args, strict=False), **kwargs) for args, kwargs in first_step]
