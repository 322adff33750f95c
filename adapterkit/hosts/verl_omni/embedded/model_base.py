"""The two registries, and the base classes of a training adapter. Both are keyed by (architecture, algorithm)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from adapterkit.hosts.verl_omni.embedded import ulysses_mask

if TYPE_CHECKING:
    from tensordict import TensorDict

    from adapterkit.hosts.verl_omni.embedded.configs import DiffusionModelConfig

Inputs = dict[str, Any]

# `inject_condition` leaves the target's token count under this key, and `forward` crops the prediction to it.
_TARGET_LENGTH = "_target_seq_len"


def import_external_libs(names: str | list[str] | None) -> None:
    for name in [names] if isinstance(names, str) else names or []:
        import_module(name)


class DiffusionModelBase(ABC):
    _registry: ClassVar[dict[tuple[Any, str], type[DiffusionModelBase]]] = {}

    @classmethod
    def register(cls, architecture: str, algorithm: str) -> Callable[[Any], Any]:
        def add(adapter: Any) -> Any:
            cls._registry[architecture, algorithm] = adapter
            return adapter

        return add

    @classmethod
    def peek_class(cls, architecture: str | None, algorithm: str) -> type[DiffusionModelBase] | None:
        return cls._registry.get((architecture, algorithm))

    @classmethod
    def get_class(cls, model_config: DiffusionModelConfig) -> type[DiffusionModelBase]:
        if model_config.architecture in ulysses_mask.ARCHITECTURES:
            ulysses_mask.apply_qwen_image_ulysses_mask_fix()
        return cls.get_class_by_name(model_config.architecture, model_config.algorithm, model_config.external_lib)

    @classmethod
    def get_class_by_name(
        cls, architecture: str | None, algorithm: str, external_lib: str | None = None
    ) -> type[DiffusionModelBase]:
        import_external_libs(external_lib)
        if adapter := cls.peek_class(architecture, algorithm):
            return adapter
        raise NotImplementedError(
            f"No training adapter is registered for {(architecture, algorithm)}, only for {sorted(cls._registry)}."
        )

    @classmethod
    def build_module(cls, model_config: DiffusionModelConfig, torch_dtype: torch.dtype) -> torch.nn.Module | None:
        """Optional: load the transformer. With None, the engine loads it through diffusers."""
        return None

    @classmethod
    def configure_train_mode(cls, module: torch.nn.Module) -> None:
        """Optional: runs after `module.train()`."""
        return None

    @classmethod
    def validate_lora_config(cls, model_config: DiffusionModelConfig) -> None:
        """Optional: raise for LoRA settings that the model cannot train with."""
        return None

    @classmethod
    def prepare_processor_files(cls, model_path: str) -> str | None:
        """Optional: make the checkpoint's processor loadable, and return its folder."""
        return None

    @classmethod
    def configure_trainable_params(cls, module: torch.nn.Module, model_config: DiffusionModelConfig) -> None:
        """Optional: freeze or unfreeze parameters."""
        return None

    @classmethod
    @abstractmethod
    def build_scheduler(cls, model_config: DiffusionModelConfig) -> Any:
        """A scheduler with its timesteps set."""

    @classmethod
    @abstractmethod
    def set_timesteps(cls, scheduler: Any, model_config: DiffusionModelConfig, device: str) -> None:
        """Give the scheduler the rollout's sigmas."""

    @classmethod
    @abstractmethod
    def prepare_model_inputs(
        cls,
        module: torch.nn.Module,
        model_config: DiffusionModelConfig,
        latents: torch.Tensor,
        timesteps: torch.Tensor,
        prompt_embeds: torch.Tensor,
        prompt_embeds_mask: torch.Tensor | None,
        negative_prompt_embeds: torch.Tensor | None,
        negative_prompt_embeds_mask: torch.Tensor | None,
        micro_batch: TensorDict,
        step: int,
    ) -> tuple[Inputs, Inputs | None]:
        """The transformer's arguments at `step`, for the positive and the negative branch."""

    @classmethod
    @abstractmethod
    def forward_and_sample_previous_step(
        cls,
        module: torch.nn.Module,
        scheduler: Any,
        model_config: DiffusionModelConfig,
        model_inputs: Inputs,
        negative_model_inputs: Inputs | None,
        scheduler_inputs: TensorDict,
        step: int,
    ) -> Any:
        """`(log_prob, prev_sample_mean, std_dev_t, sqrt_dt)` of the transition that the rollout took at `step`."""

    @classmethod
    def forward(
        cls,
        module: torch.nn.Module,
        model_config: DiffusionModelConfig,
        model_inputs: Inputs,
        negative_model_inputs: Inputs | None = None,
    ) -> Any:
        return module(**model_inputs)[0]


class DiffusionI2IModelBase(DiffusionModelBase):
    """Adds a condition, by default as tokens after the target's."""

    @classmethod
    def prepare_condition(cls, micro_batch: TensorDict, latents: torch.Tensor, step: int) -> Inputs | None:
        """The condition's tensors. The dispatcher refuses None, so every subclass overrides this."""
        return None

    @classmethod
    def inject_condition(
        cls, model_inputs: Inputs, negative_model_inputs: Inputs | None, condition: Inputs | None
    ) -> tuple[Inputs, Inputs | None]:
        if not condition:
            return model_inputs, negative_model_inputs
        tokens = condition.get("image_latents")
        if tokens is None:
            raise ValueError(f"inject_condition needs 'image_latents' in the condition, which has {list(condition)}.")
        if "image_latents" in model_inputs:
            raise ValueError("model_inputs holds 'image_latents', a reserved key: use 'condition_image_latents'.")
        batch, length = model_inputs["hidden_states"].shape[:2]
        if tokens.ndim != 3 or len(tokens) != batch:
            raise ValueError(f"image_latents must be 3-D with batch size {batch}, not {tuple(tokens.shape)}.")
        for branch in (model_inputs, negative_model_inputs):
            if branch is not None:
                target = branch["hidden_states"]
                branch["hidden_states"] = torch.cat([target, tokens.to(target)], dim=1)
                branch[_TARGET_LENGTH] = length
        return model_inputs, negative_model_inputs

    @classmethod
    def forward(
        cls,
        module: torch.nn.Module,
        model_config: DiffusionModelConfig,
        model_inputs: Inputs,
        negative_model_inputs: Inputs | None = None,
    ) -> Any:
        positive = dict(model_inputs)
        negative = None if negative_model_inputs is None else dict(negative_model_inputs)
        lengths = {branch.pop(_TARGET_LENGTH, None) for branch in (positive, negative or {})} - {None}
        if len(lengths) > 1:
            raise ValueError(f"The CFG branches disagree on the target's sequence length: {sorted(lengths)}.")
        prediction = super().forward(module, model_config, positive, negative)
        if not lengths:
            return prediction
        length = lengths.pop()
        if prediction.shape[1] < length:
            raise ValueError(f"The prediction has {prediction.shape[1]} tokens, fewer than the target's {length}.")
        return prediction[:, :length]


class VllmOmniPipelineBase:
    _registry: ClassVar[dict[tuple[str, str], type]] = {}

    @classmethod
    def register(cls, architecture: str, algorithm: str) -> Callable[[Any], Any]:
        def add(pipeline: Any) -> Any:
            # Batching is not inherited: an adapter has to claim it for its own `forward`.
            pipeline.supports_request_batch = vars(pipeline).get("supports_request_batch", False)
            cls._registry[architecture, algorithm] = pipeline
            return pipeline

        return add

    @classmethod
    def get_class(cls, architecture: str, algorithm: str) -> type | None:
        return cls._registry.get((architecture, algorithm))

    @classmethod
    def get_pipeline_path(cls, architecture: str, algorithm: str) -> str | None:
        pipeline = cls.get_class(architecture, algorithm)
        return None if pipeline is None else f"{pipeline.__module__}.{pipeline.__qualname__}"
