"""What vLLM-Omni's model runner does with the switches that a user can turn on beside any adapter."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm_omni.diffusion.cache import prompt_embed_cache
from vllm_omni.diffusion.models.interface import supports_step_execution

from adapterkit.hosts.vllm.engine import Engine

EAGER_SKIPPING = {
    "tea_cache": {"rel_l1_thresh": 1e9},
    "cache_dit": {"residual_diff_threshold": 1.0, "max_warmup_steps": 1},
}
"""Each cache backend, with a config under which it skips work even on random weights."""


def starts_stepwise(engine: Engine) -> bool:
    """The runner looks only for the methods, whatever `supports_step_execution` is set to."""
    return bool(supports_step_execution(engine.pipeline))


@contextmanager
def prompt_cache(engine: Engine) -> Iterator[bool]:
    """Turn the prompt cache on for a while. Yield whether the pipeline has anything that it can cache."""
    cache = prompt_embed_cache.install_prompt_embed_cache(engine.pipeline, model_tag=engine.config.model_class_name)
    try:
        yield cache is not None
    finally:
        prompt_embed_cache.uninstall_prompt_embed_cache(engine.pipeline)


def enable_cache_backend(engine: Engine, steps: int) -> bool:
    """Install the backend that the engine's config names. False if there is none, or the engine refuses it."""
    from vllm_omni.diffusion.cache.selector import get_cache_backend

    backend = get_cache_backend(engine.config.cache_backend, engine.config.cache_config)
    if backend is None:
        return False
    try:
        backend.enable(engine.pipeline)
    except ValueError:
        return False
    backend.refresh(engine.pipeline, steps)
    return True
