"""A package's bundle, pipeline and engine, put together as UniRL's trainer does, but in this process."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from diffusers.training_utils import cast_training_params
from omegaconf import OmegaConf
from unirl.distributed.group.remote import RankInfo
from unirl.models.types.post_materialize import apply_deferred_ops
from unirl.rollout.engine.trainside.engine import TrainsideRolloutEngine
from unirl.train.backend.base import resolve_trainable_module
from unirl.train.lora import inject_lora

from adapterkit.hosts.fsdp import cast_inputs_like_fsdp
from adapterkit.hosts.policy import Setup, TransportError, Unsupported
from adapterkit.hosts.unirl.classes import Classes
from adapterkit.reference_models.twins.stock import call_parameters

TRAINABLE_ATTR = "transformer"


class Runtime:
    """Each part is built when first used. `settings` reach the config and the pipeline wherever they have the name."""

    def __init__(self, setup: Setup, classes: Classes, checkpoint: Path, **settings: Any) -> None:
        self.setup = setup
        self.classes = classes
        self.checkpoint = checkpoint
        self.settings = {
            "pretrained_model_ckpt_path": str(checkpoint),
            "device": setup.device,
            "model_precision": setup.precision,
            "autocast_precision": setup.precision,
            "trajectory_precision": "fp32",
            "meta_init_transformer": False,
            "trust_remote_code": False,
            **settings,
        }

    def with_settings(self, **settings: Any) -> "Runtime":
        """Another pipeline on a bundle of its own."""
        return Runtime(self.setup, self.classes, self.checkpoint, **{**self.settings, **settings})

    def with_pipeline_settings(self, **settings: Any) -> "Runtime":
        """Another pipeline on the same bundle."""
        runtime = self.with_settings(**settings)
        runtime.bundle = self.bundle
        return runtime

    @property
    def _config_settings(self) -> dict[str, Any]:
        return {
            name: value for name, value in self.settings.items() if name in self.classes.config.__dataclass_fields__
        }

    @cached_property
    def config(self) -> Any:
        return self.classes.config(**self._config_settings)

    @cached_property
    def bundle_block(self) -> Any:
        """The recipe's `bundle` entry, which the trainer passes unbuilt to `latent_shape`."""
        return OmegaConf.create({"config": self._config_settings})

    @cached_property
    def bundle(self) -> Any:
        return self.on_worker(self.classes.bundle.from_config(self.config))

    def on_worker(self, role: Any) -> Any:
        """UniRL's worker gives each role its rank, and replaces its `device` with a string."""
        role.setup(transport=None, device=self.setup.device, rank_info=RankInfo())
        return role

    @cached_property
    def module(self) -> torch.nn.Module:
        """What the train backend would wrap."""
        module: torch.nn.Module = resolve_trainable_module(self.bundle, self._trainable_attr)
        if self.setup.precision == "bf16":
            cast_inputs_like_fsdp(module, torch.bfloat16)
        return module

    @property
    def _trainable_attr(self) -> str:
        """A recipe may name another attribute than the default, and must then name the one that the stage trains."""
        if hasattr(self.bundle, TRAINABLE_ATTR):
            return TRAINABLE_ATTR
        trained = self.stage.trainable_module()
        return next((name for name, value in vars(self.bundle).items() if value is trained), TRAINABLE_ATTR)

    def pipeline_takes(self, setting: str) -> bool:
        kind = self.classes.pipeline
        return setting in call_parameters(kind, "from_bundle" if hasattr(kind, "from_bundle") else "__init__")

    @cached_property
    def pipeline(self) -> Any:
        """Built on the injected bundle, with the settings that its own `from_config` would pass on."""
        offered = {"config": self.config, **vars(self.config), **self.settings}
        taken = {name: value for name, value in offered.items() if self.pipeline_takes(name)}
        build = getattr(self.classes.pipeline, "from_bundle", self.classes.pipeline)
        return self.on_worker(build(bundle=self.bundle, **taken))

    @cached_property
    def stage_attr(self) -> str:
        usual, method = ("ar", "autoregress") if self.classes.autoregressive else ("diffusion", "diffuse")
        if hasattr(self.pipeline, usual):
            return usual
        for name, value in vars(self.pipeline).items():
            if hasattr(value, method):
                return str(name)
        raise TransportError(f"no attribute of {type(self.pipeline).__name__} is a stage with `{method}`")

    @property
    def stage(self) -> Any:
        return getattr(self.pipeline, self.stage_attr)

    @property
    def stage_module(self) -> torch.nn.Module:
        """The module that the stage calls: the backend's, unless the stage holds a copy."""
        held = list(vars(self.stage).values())
        held += [inner for value in held for inner in getattr(value, "__dict__", {}).values()]
        copies = (each for each in held if type(each) is type(self.module) and each is not self.module)
        return next(copies, self.module)

    def engine(self, forward_batch_size: int | None = None) -> Any:
        return TrainsideRolloutEngine(
            pipeline=self.pipeline, stage_attrs=[self.stage_attr], forward_batch_size=forward_batch_size
        )

    def generate(self, request: Any, seed: int, forward_batch_size: int | None = None) -> Any:
        """Stages draw from the global generators: these are seeded, and then given their state back."""
        # The engine samples in eval mode and then restores this one, in which the train stack replays.
        self.module.train()
        with torch.random.fork_rng(devices=[self.setup.device] if self.setup.device != "cpu" else []):
            torch.manual_seed(seed)
            return self.engine(forward_batch_size).generate(request)

    def conditions(self, part: Any) -> Any:
        """A generated Part's conditions, typed as the algorithm types them."""
        return self.classes.conditions.from_dict(dict(part.conditions))

    def add_lora(self, rank: int, alpha: float, targets: Sequence[str] | str) -> None:
        if alpha != int(alpha):
            raise Unsupported(f"UniRL takes a whole number for the LoRA's alpha, not {alpha}")
        stage = self.stage  # The trainer builds it first, so a copy made there misses the LoRA.
        inject_lora(self.module, rank=rank, alpha=alpha, target_modules=targets)
        apply_deferred_ops(self.module)
        cast_training_params(self.module, torch.float32)  # as the backend's `master_dtype` does
        if stage.trainable_module() is not self.module:
            raise TransportError("with a LoRA, `trainable_module()` is not the bundle's module")
