"""A UniRL diffusion package as a `Policy`: rollouts in the trainside engine, replay through the same stage."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline
from unirl.sde.kernels import CPSSDEStrategy, DanceSDEStrategy, FlowSDEStrategy
from unirl.types.primitives import Image, Images, Texts
from unirl.types.sample import Part, Sample
from unirl.types.sampling import DiffusionSamplingParams

from adapterkit.errors import CannotRun
from adapterkit.hosts.model import choose_model
from adapterkit.hosts.policy import Model, NotDiffusion, Rollout, Setup, Transition, TransportError, Unsupported
from adapterkit.hosts.unirl.classes import import_package
from adapterkit.hosts.unirl.family import find_family
from adapterkit.hosts.unirl.runtime import Runtime
from adapterkit.records import Row, Sampling
from adapterkit.reference_models.twins.areas import shrink_pixel_areas
from adapterkit.reference_models.twins.checkpoint import read_checkpoint
from adapterkit.reference_models.twins.classes import import_class
from adapterkit.reference_models.twins.configs import read_config
from adapterkit.reference_models.twins.stock import call_parameters

__all__ = ["UniRLPolicy", "algorithm_params", "configure", "import_package", "open_policy"]

STRATEGIES = {"sde": FlowSDEStrategy, "cps": CPSSDEStrategy, "dance_sde": DanceSDEStrategy}
TRAIN_TIMESTEPS = 1000


class UniRLPolicy:
    """`Rollout.payload` is the generated Part."""

    host = "unirl"
    pins_schedule = True
    takes_negative_prompts = False
    groups_requests = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        classes = import_package(setup.package)
        if classes.autoregressive:
            raise NotDiffusion("the package is autoregressive, not a diffusion model")
        self.model = choose_model(setup, find_family(classes))
        if self.model.recipe.num_frames > 1:
            raise CannotRun("it makes videos, and only UniRL's image packages can be run")
        if find_spec("torchvision") is None and _needs_torchvision(self.model):
            raise CannotRun("this model needs torchvision, which UniRL does not install. Run: pip install torchvision")
        stock = import_class(*self.model.pipeline.split(":"))
        self._has_true_cfg = "true_cfg_scale" in call_parameters(stock)
        if self.model.tiny:
            shrink_pixel_areas()
        scheduler = read_config(self.model.path / "scheduler" / "scheduler_config.json")
        self.runtime = Runtime(
            setup, classes, self.model.path, strategy=FlowSDEStrategy(), shift=scheduler.get("shift", 1)
        )

    @property
    def module(self) -> torch.nn.Module:
        return self.runtime.module

    @property
    def rollout_module(self) -> torch.nn.Module:
        return self.runtime.stage_module

    @property
    def rollout_parts(self) -> dict[str, torch.nn.Module]:
        parts = dict(vars(self.runtime.bundle))
        for held in list(parts.values()):
            if isinstance(held, DiffusionPipeline):
                parts.update(held.components)
        return {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}

    @property
    def rollout_adapter(self) -> type:
        """The code that reports point to."""
        return type(self.runtime.stage)

    def params(self, sampling: Sampling) -> Any:
        """New sampling params, completed as UniRL's trainer completes them. The engine adds the sigmas."""
        guidance = 1.0 if sampling.guidance_scale is None else sampling.guidance_scale
        params = DiffusionSamplingParams(
            height=sampling.height,
            width=sampling.width,
            num_inference_steps=sampling.num_inference_steps,
            # UniRL's `guidance_scale` is always the CFG scale, whatever diffusers calls that.
            guidance_scale=sampling.true_cfg_scale if self._has_true_cfg else guidance,
            distilled_guidance_scale=guidance,
            max_sequence_length=sampling.max_sequence_length,
            eta=sampling.noise_level,
            sde_indices=list(_window(sampling)),
        )
        if latent_shape := getattr(self.runtime.classes.pipeline, "latent_shape", None):
            with suppress(NotImplementedError):  # The trainer takes this for "leave the noise to the stage".
                shape = latent_shape(model_config=self.runtime.bundle_block, sampling_spec=params)
                params.init_noise_latent_shape = [int(size) for size in shape]
        return params

    def request(self, rows: Sequence[Row], params: Any) -> Any:
        """A Sample shaped like those of UniRL's data source: the text at the root, the image in a Part below it."""
        empty = self.model.recipe.negative_prompt
        if any(row.negative_prompt not in (None, empty) for row in rows):
            raise Unsupported(f"UniRL reads no negative prompt from the data: it always uses {empty!r}")
        if {len(row.images) for row in rows} not in ({0}, {1}):
            raise Unsupported("UniRL takes one condition image for every row of a batch, or for none")
        texts = Texts(texts=[row.prompt for row in rows])
        parts = [Part.input([f"row{index}" for index in range(len(rows))], primitives={"text": texts})]
        if rows[0].images:
            arrays = (np.array(row.images[0].convert("RGB")) for row in rows)
            images = Images.from_list([Image(pixels=torch.from_numpy(each).permute(2, 0, 1) / 255) for each in arrays])
            parts.append(parts[0].input_child({"image": images}))
        return Sample.request(*parts).fork(params.samples_per_prompt, sampling_params=params)

    def roll_out(self, rows: Sequence[Row], seeds: Sequence[int], sampling: Sampling) -> Rollout:
        configure(self.runtime, sampling)
        request = self.request(rows, self.params(sampling))
        request.parts[-1].init_noise_group_ids = [str(seed) for seed in seeds]
        with self._step_noise_by_row(seeds):
            # Inverted, or what a stage draws from the global generator would repeat the first row's step noise.
            part = self.runtime.generate(request, ~seeds[0]).parts[-1]
        segment, window = part.segment, _window(sampling)
        try:
            latents = torch.stack([segment.latents_at(step) for step in range(window.start, window.stop + 1)], dim=1)
        except KeyError as error:
            raise TransportError(f"the segment lacks a latent that replay needs: {error.args[0]}") from error
        timesteps = segment.sigmas[window.start : window.stop].expand(len(rows), -1) * TRAIN_TIMESTEPS
        media = (part.primitives["image"].to_dense().float() * 255).round().to(torch.uint8)
        return Rollout(sampling, media, latents, timesteps, segment.sde_logp if sampling.logprobs else None, part)

    @contextmanager
    def _step_noise_by_row(self, seeds: Sequence[int]) -> Iterator[None]:
        """Stages leave the step noise to the global generator, where a row's noise would depend on its batch."""
        strategy = self.runtime.stage.strategy
        generators = [torch.Generator(self.setup.device).manual_seed(seed) for seed in seeds]
        strategy.denoise = functools.partial(strategy.denoise, generator=generators)
        try:
            yield
        finally:
            del strategy.denoise

    def replay(self, rollout: Rollout, step: int, samples: Sequence[int] | None = None) -> Transition:
        configure(self.runtime, rollout.sampling)
        part = rollout.payload if samples is None else rollout.payload.select(list(samples))
        stage, index = self.runtime.stage, _window(rollout.sampling)[step]
        params = algorithm_params(self.params(rollout.sampling))
        result = stage.replay(self.runtime.conditions(part), segment=part.segment, params=params, step_indices=[index])
        if result.prev_sample_means is None:
            raise TransportError("replay returned no `prev_sample_means`, which the KL penalty needs")
        sigmas = part.segment.sigmas.float()
        std = stage.strategy.transition_std(
            sigma=sigmas[index], sigma_next=sigmas[index + 1], eta=params.eta, sigma_max=sigmas[1]
        )
        return Transition(result.log_probs[:, 0], result.prev_sample_means[:, 0], std.expand(part.batch_size))

    def sigmas(self, sampling: Sampling) -> torch.Tensor:
        schedule = self.runtime.engine().schedule_policy
        if schedule is None:
            raise TransportError("the engine pins no sigmas, since the stage is not a DiffusionStage")
        sigmas: torch.Tensor = schedule.compute_sigma(
            num_inference_steps=sampling.num_inference_steps, height=sampling.height, width=sampling.width
        )
        return sigmas

    def add_lora(self, rank: int, alpha: float, targets: Sequence[str]) -> None:
        self.runtime.add_lora(rank, alpha, targets)

    def sync(self) -> None:
        """The rollout runs on the very weights that training updates."""


def configure(runtime: Runtime, sampling: Sampling) -> None:
    """Apply the settings that a recipe gives to the pipeline once, and not with each request."""
    runtime.stage.strategy = STRATEGIES[sampling.sde_type]()
    for stage in vars(runtime.pipeline).values():
        if hasattr(stage, "max_sequence_length"):
            stage.max_sequence_length = sampling.max_sequence_length


def algorithm_params(params: Any) -> Any:
    """An algorithm has the recipe's `sampling`, without what the trainer and the engine add to each request."""
    return dataclasses.replace(params, sigmas=None, sde_indices=None, init_noise_latent_shape=None)


def _needs_torchvision(model: Model) -> bool:
    """UniRL converts condition images with it, and transformers' processors do not load without it."""
    parts = read_checkpoint(str(model.path)).components.values()
    return model.recipe.max_images > 0 or any(part.class_name.endswith("Processor") for part in parts)


def _window(sampling: Sampling) -> range:
    """A batch has one set of SDE steps. It is the first that the range allows, so that no row's seed decides it."""
    steps, size = sampling.num_inference_steps, sampling.sde_window_size
    start = sampling.sde_window_range[0] if sampling.sde_window_range and size else 0
    window = range(steps - 1) if size is None else range(start, start + size)
    if not window or window.stop > steps:
        raise Unsupported(f"an SDE window of {len(window)} steps from step {start} does not fit a schedule of {steps}")
    return window


open_policy = UniRLPolicy
