"""A VeRL-Omni package as a `Policy`: rollouts in vLLM-Omni, replay through the training adapter."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from diffusers.training_utils import cast_training_params
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from verl_omni.pipelines import utils as dispatcher
from verl_omni.pipelines.model_base import DiffusionI2IModelBase
from verl_omni.workers.config import DiffusionModelConfig

from adapterkit.hosts.fsdp import cast_inputs_like_fsdp
from adapterkit.hosts.model import choose_model, declare_encoder_dtype, load_transformer, scratch_copy
from adapterkit.hosts.policy import Rollout, Setup, Transition, TransportError
from adapterkit.hosts.verl_omni import batch, embedded, server
from adapterkit.hosts.verl_omni.adapters import import_package, real_host_needs_explained
from adapterkit.hosts.verl_omni.agent import CONFIG_SECTIONS, STOCK_LOOP, Agent
from adapterkit.hosts.vllm.engine import Engine
from adapterkit.hosts.vllm.lora import TensorLoraManager
from adapterkit.records import Row, Sampling
from adapterkit.reference_models.twins.areas import shrink_pixel_areas
from adapterkit.reference_models.twins.profile import stored_profiles


@dataclass
class Payload:
    fields: batch.Fields
    latest: tuple[object, batch.MicroBatch] | None = field(default=None, repr=False)
    """The engine scores every step of a micro-batch from one TensorDict, so a hook that changes it is felt."""


class VerlOmniPolicy:
    pins_schedule = False
    takes_negative_prompts = True
    groups_requests = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.host = f"verl-omni ({'embedded' if embedded.is_installed() else 'real'})"
        self.dtype = torch.bfloat16 if setup.precision == "bf16" else torch.float32
        self.adapters = import_package(setup.package)
        architecture, self.algorithm = key = self.adapters.sde_key(setup.package.model)
        if key not in self.adapters.training or key not in self.adapters.rollout:
            raise TransportError(f"{key} is registered for only one of training and rollout")
        self.training_adapter, self.rollout_adapter = self.adapters.training[key], self.adapters.rollout[key]
        bases = [f"{base.__module__}:{base.__name__}" for base in self.rollout_adapter.__mro__]
        self.injects_condition = issubclass(self.training_adapter, DiffusionI2IModelBase)
        family = _family(bases, takes_images=self.injects_condition or self.adapters.agent_loop is not None)
        self.port = _port(self.rollout_adapter, setup.package.module)
        self.model = choose_model(setup, family, architecture, f"{self.port.__module__}:{self.port.__name__}")
        if self.model.tiny:
            shrink_pixel_areas()
        self.path = scratch_copy(self.model.path, setup.workdir)
        # Twins are saved in fp32 and releases in bf16. A real checkpoint is only ever widened, which is exact.
        if self.model.tiny or self.dtype == torch.float32:
            declare_encoder_dtype(self.path, self.dtype)
        self.global_steps = 1
        self.engine_switches: dict[str, Any] = {}
        """Fields of the engine's config, to be set before the first rollout."""
        self._training_sides: dict[Sampling, tuple[Any, Any]] = {}

    @cached_property
    def engine(self) -> Engine:
        with real_host_needs_explained():
            return self._start_engine(self.rollout_adapter, **self.engine_switches)

    def _start_engine(self, pipeline: type, **switches: Any) -> Engine:
        return Engine(self.path, pipeline, self.setup.device, self.dtype, tiny=self.model.tiny, **switches)

    @property
    def rollout_parts(self) -> dict[str, torch.nn.Module]:
        return dict(self.engine.pipeline.named_children())

    @property
    def rollout_module(self) -> torch.nn.Module:
        transformer: torch.nn.Module = self.engine.pipeline.transformer
        return transformer

    @cached_property
    def agent(self) -> Agent:
        self.training_adapter.prepare_processor_files(str(self.path))
        recipe = self.model.recipe
        extra = {name: dataclasses.asdict(entry) for name, entry in recipe.extra_tokenizers.items()}
        config = self._model_config(Sampling(), load_tokenizer=True, extra_tokenizers=extra)
        return Agent(config, recipe, self.adapters.agent_loop or STOCK_LOOP)

    @cached_property
    def module(self) -> torch.nn.Module:
        module: torch.nn.Module | None = self.training_adapter.build_module(self._model_config(Sampling()), self.dtype)
        if module is None:
            module = load_transformer(self.path, self.dtype)
        if self.dtype != torch.float32:
            cast_inputs_like_fsdp(module, self.dtype)
        return module.to(self.setup.device if self.setup.place_module else "cpu", self.dtype).eval()

    def _model_config(self, sampling: Sampling, **settings: Any) -> Any:
        return DiffusionModelConfig(
            path=str(self.path),
            algorithm=self.algorithm,
            attn_backend="native",
            **_config_sections(sampling),
            **{"load_tokenizer": False, **settings},
        )

    def sampling_params(self, sampling: Sampling, seed: int) -> dict[str, Any]:
        """What the agent loop is given: both config sections whole, unset values included."""
        sections = _config_sections(sampling).values()
        params = {key: value for section in sections for key, value in section.items() if not key.startswith("_")}
        # Training names its step, though by default it asks for no log-probabilities. Validation does not.
        is_validation = not (sampling.logprobs or sampling.noise_level)
        step = {} if is_validation else {"global_steps": self.global_steps}
        if self.model.recipe.sde_window_seed is not None:
            params["sde_window_seed"] = self.model.recipe.sde_window_seed
        return {**params, **step, "logprobs": sampling.logprobs, "seed": seed}

    def roll_out(self, rows: Sequence[Row], seeds: Sequence[int], sampling: Sampling) -> Rollout:
        sample = self._sample_in_groups if self.groups_requests else self._sample
        with real_host_needs_explained():
            return self.collect(sample(list(zip(rows, seeds, strict=True)), sampling), sampling)

    def _sample(self, jobs: Sequence[tuple[Row, int]], sampling: Sampling) -> list[server.Response]:
        def serve(arguments: dict[str, Any]) -> server.Response:
            return server.response(self.engine.generate([server.engine_request(arguments)])[0], sampling.logprobs)

        outputs = self.agent.run([(row, self.sampling_params(sampling, seed)) for row, seed in jobs], serve)
        return [
            server.Response(out.response_diffusion_output, out.response_logprobs, out.extra_fields) for out in outputs
        ]

    def _sample_in_groups(self, jobs: Sequence[tuple[Row, int]], sampling: Sampling) -> list[server.Response]:
        responses = []
        for _, group in itertools.groupby(jobs, key=lambda job: id(job[0])):
            (row, *_), seeds = zip(*group, strict=True)
            request = server.engine_request(self.agent.request(row, self.sampling_params(sampling, seeds[0])))
            request.sampling_params.num_outputs_per_prompt = len(seeds)
            request.sampling_params.generator = [torch.Generator(self.engine.device).manual_seed(s) for s in seeds]
            [output] = self.engine.generate([request])
            responses += [server.response(output, sampling.logprobs, index) for index in range(len(seeds))]
        return responses

    def stock_engine(self) -> Engine:
        """The vLLM-Omni pipeline that the rollout adapter builds on, without the adapter."""
        return self._start_engine(self.port)

    def generate_from_text(self, engine: Engine, row: Row, sampling: Sampling) -> torch.Tensor:
        request = server.engine_request(self.agent.request(row, self.sampling_params(sampling, 0)))
        images = {"multi_modal_data": {"image": list(row.images)}} if row.images else {}
        request.prompt = {"prompt": row.prompt, "negative_prompt": row.negative_prompt, **images}
        return server.pixels(engine.generate([request])[0].images[0])

    def collect(self, responses: Sequence[server.Response], sampling: Sampling) -> Rollout:
        length = self.model.recipe.max_prompt_embed_length or sampling.max_sequence_length
        fields = batch.join([response.extra_fields for response in responses], length)
        media = batch.stack("the decoded output", [response.diffusion_output for response in responses])
        scores = [response.log_probs for response in responses]
        log_probs = None if scores[0] is None else batch.stack("the log-probabilities", scores)
        return Rollout(sampling, media, fields["all_latents"], fields["all_timesteps"], log_probs, Payload(fields))

    def training_side(self, sampling: Sampling) -> tuple[Any, Any]:
        """The model config and the scheduler that the trainer builds from these settings."""
        if sampling not in self._training_sides:
            config = self._model_config(sampling)
            self._training_sides[sampling] = config, dispatcher.build_scheduler(config)
        return self._training_sides[sampling]

    def sigmas(self, sampling: Sampling) -> torch.Tensor:
        sigmas: torch.Tensor = self.training_side(sampling)[1].sigmas
        return sigmas

    def micro_batch(self, rollout: Rollout, samples: Sequence[int] | None = None, sp_size: int = 1) -> batch.MicroBatch:
        payload: Payload = rollout.payload
        samples = list(range(len(rollout.latents)) if samples is None else samples)
        if payload.latest is None or payload.latest[0] != (samples, sp_size):
            micro_batch = batch.MicroBatch(payload.fields, samples, rollout.sampling, sp_size, self.setup.device)
            payload.latest = (samples, sp_size), micro_batch
        return payload.latest[1]

    def replay(self, rollout: Rollout, step: int, samples: Sequence[int] | None = None, sp_size: int = 1) -> Transition:
        micro_batch, sampling = self.micro_batch(rollout, samples, sp_size), rollout.sampling
        self._set_mode(training=torch.is_grad_enabled())
        data = micro_batch.data
        with real_host_needs_explained():
            config, scheduler = self.training_side(sampling)
            inputs = dispatcher.prepare_model_inputs(
                self.module, config, data["all_latents"], data["all_timesteps"], *micro_batch.embeddings(), data, step
            )
            result = dispatcher.forward_and_sample_previous_step(self.module, scheduler, config, *inputs, data, step)
        if not isinstance(result, tuple | list) or len(result) != 4:
            raise TransportError(
                "forward_and_sample_previous_step must return (log_prob, prev_sample_mean, std_dev_t, sqrt_dt)"
            )
        log_prob, mean, std_dev_t, sqrt_dt = result
        # Of the three SDE types, only `sde` leaves the step size out of `std_dev_t`.
        std = std_dev_t.flatten() * (sqrt_dt.flatten() if sampling.sde_type == "sde" else 1)
        return Transition(log_prob, mean, std.expand(len(mean)))

    def _set_mode(self, training: bool) -> None:
        if self.module.training != training:
            self.module.train(training)
            if training:
                self.training_adapter.configure_train_mode(self.module)

    def add_lora(self, rank: int, alpha: float, targets: Sequence[str]) -> None:
        self._model_config(Sampling(), lora_rank=rank, lora_alpha=alpha, target_modules=list(targets))  # validates
        self.lora_config = LoraConfig(
            r=rank, lora_alpha=alpha, target_modules=list(targets), init_lora_weights="gaussian"
        )
        if hasattr(self.module, "add_adapter"):
            self.module.add_adapter(self.lora_config)  # type: ignore[operator]
        else:
            inject_adapter_in_model(self.lora_config, self.module)
        cast_training_params(self.module, torch.float32)

    @cached_property
    def lora_manager(self) -> TensorLoraManager:
        return TensorLoraManager(self.engine.pipeline, self.engine.device, self.dtype)

    def sync(self) -> None:
        weights = get_peft_model_state_dict(self.module, save_embedding_layers=False)
        # The engine scales what it receives in place, and the real route hands it copies.
        tensors = {f"transformer.{name}": _whole(weight).clone() for name, weight in weights.items()}
        with self.engine.context():
            self.lora_manager.load(tensors, self.lora_config.to_dict())


def _config_sections(sampling: Sampling) -> dict[str, Any]:
    values = {**vars(sampling), "sde_window_range": sampling.sde_window_range and list(sampling.sde_window_range)}
    return {
        name: kind(**{each.name: values[each.name] for each in dataclasses.fields(kind) if each.name in values})
        for name, kind in CONFIG_SECTIONS.items()
    }


def _family(bases: list[str], takes_images: bool) -> str | None:
    """The stored profile of the nearest stock pipeline. Some pipelines have one for text and one for editing."""
    profiles = stored_profiles()
    known = [name for name, profile in profiles.items() if profile.rollout_base in bases]

    def distance(name: str) -> tuple[int, bool]:
        return bases.index(profiles[name].rollout_base), profiles[name].takes_images != takes_images

    return min(known, key=distance, default=None)


def _port(adapter: type, package: str) -> type:
    """The pipeline that the adapter subclasses, passing over mixins and other adapters."""
    pipelines = (base for base in adapter.__mro__ if issubclass(base, torch.nn.Module))
    return next(base for base in pipelines if not base.__module__.startswith((f"{package}.", "verl_omni.")))


def _whole(weight: torch.Tensor) -> torch.Tensor:
    """Gather a weight that FSDP has sharded."""
    whole: torch.Tensor = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    return whole.detach()


open_policy = VerlOmniPolicy
