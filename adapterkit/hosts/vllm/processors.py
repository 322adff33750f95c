"""The engine's pre- and post-processors, as they are now and as they were before any adapter was imported."""

import importlib.util
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, Literal

from vllm_omni.diffusion import registry
from vllm_omni.diffusion.data import OmniDiffusionConfig

from adapterkit.reference_models.twins.areas import shrink_pixel_areas_in

Stage = Literal["pre", "post"]
Processor = Callable[[Any], Any] | None


def shipped_modules() -> dict[str, str]:
    """Each architecture that the engine ships, and the module of its pipeline."""
    models = _as_shipped(registry.__name__)._DIFFUSION_MODELS
    return {name: f"vllm_omni.diffusion.models.{folder}.{file}" for name, (folder, file, _) in models.items()}


def registered_module(architecture: str) -> str:
    """The module of the pipeline that the engine would now run for this architecture."""
    folder, file, _ = registry._DIFFUSION_MODELS[architecture]
    return f"vllm_omni.diffusion.models.{folder}.{file}" if file else str(folder)


def current_processor(stage: Stage, config: OmniDiffusionConfig) -> Processor:
    processor: Processor = getattr(registry, f"get_diffusion_{stage}_process_func")(config)
    return processor


def shipped_processor(stage: Stage, config: OmniDiffusionConfig) -> Processor:
    factories = getattr(_as_shipped(registry.__name__), f"_DIFFUSION_{stage.upper()}_PROCESS_FUNCS")
    if config.model_class_name not in factories:
        return None
    module = _as_shipped(shipped_modules()[config.model_class_name])
    processor: Processor = getattr(module, factories[config.model_class_name])(config)
    return processor


@cache
def _as_shipped(name: str) -> ModuleType:
    """A second copy of a module, which nobody has patched."""
    spec = importlib.util.find_spec(name)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    shrink_pixel_areas_in(vars(module))
    return module
