"""Which of VeRL-Omni's import names the embedded host answers, and where each one is implemented."""

from collections.abc import Sequence
from typing import NamedTuple


class Offer(NamedTuple):
    source: str
    """The module, beside this one, that defines the names."""
    names: Sequence[str]
    lacking: Sequence[str] | None = None
    """The upstream module's other public names, if they are few enough to list: any name beyond them is a typo."""


_ROLLOUT_CONFIGS = ["DiffusionPipelineConfig", "DiffusionRolloutAlgoConfig"]
_CONFIGS = Offer("configs", ["DiffusionModelConfig", *_ROLLOUT_CONFIGS])

OFFERS = {
    "verl.base_config": Offer("configs", ["BaseConfig"], lacking=[]),
    "verl.experimental.agent_loop.agent_loop": Offer(
        "agent_loop", ["AgentLoopBase", "AgentLoopMetrics", "DictConfigWrap", "_agent_loop_registry", "register"]
    ),
    "verl.utils.chat_template": Offer("tokenization", ["apply_chat_template"]),
    "verl.utils.device": Offer("runtime", ["get_device_id", "get_device_name"]),
    "verl.utils.profiler": Offer("runtime", ["simple_timer"]),
    "verl.utils.ray_utils": Offer("runtime", ["get_event_loop"]),
    "verl.utils.tensordict_utils": Offer(
        "tensordicts",
        [
            "assign_non_tensor",
            "assign_non_tensor_data",
            "assign_non_tensor_stack",
            "get",
            "get_non_tensor_data",
            "get_tensordict",
            "pop",
            "unwrap_non_tensor_data",
        ],
    ),
    "verl.utils.tokenizer": Offer("tokenization", ["normalize_token_ids"]),
    "verl_omni.agent_loop": Offer("agent_loop", ["DiffusionAgentLoopOutput", "DiffusionSingleTurnAgentLoop"]),
    "verl_omni.agent_loop.diffusion_agent_loop": Offer("agent_loop", ["DiffusionAgentLoopOutput"]),
    "verl_omni.agent_loop.single_turn_agent_loop": Offer("agent_loop", ["DiffusionSingleTurnAgentLoop"]),
    "verl_omni.models.diffusers.qwen_image": Offer("ulysses_mask", ["apply_qwen_image_ulysses_mask_fix"], lacking=[]),
    "verl_omni.pipelines.diffusion_rollout_output": Offer(
        "envelope", ["rollout_output", "with_rollout_data", "wrap_rollout_postprocessor"], lacking=[]
    ),
    "verl_omni.pipelines.model_base": Offer(
        "model_base",
        ["DiffusionI2IModelBase", "DiffusionModelBase", "VllmOmniPipelineBase"],
        lacking=["DiffusionModelConfig", "OmniModelBase", "OmniRolloutPipelineBase"],
    ),
    "verl_omni.pipelines.request_batch": Offer(
        "request_batch",
        [
            "collate_prompt_mask",
            "collate_prompt_rows",
            "sample_per_sample_sde_windows",
            "split_diffusion_output_by_request",
        ],
        lacking=[],
    ),
    "verl_omni.pipelines.schedulers": Offer("scheduler", ["FlowMatchSDEDiscreteScheduler"], lacking=[]),
    "verl_omni.pipelines.schedulers.flow_match_sde": Offer(
        "scheduler", ["FlowMatchSDEDiscreteScheduler", "FlowMatchSDEDiscreteSchedulerOutput"], lacking=[]
    ),
    "verl_omni.pipelines.utils": Offer(
        "dispatcher",
        [
            "ImageGenerationRequest",
            "build_scheduler",
            "forward",
            "forward_and_sample_previous_step",
            "prepare_model_inputs",
            "set_timesteps",
        ],
        lacking=[
            "DiffusionI2IModelBase",
            "DiffusionModelBase",
            "DiffusionModelConfig",
            "get_device_name",
            "get_sigmas",
            "prepare_noisy_latents",
            "sample_noise_and_timesteps",
        ],
    ),
    "verl_omni.workers.config": _CONFIGS,
    "verl_omni.workers.config.diffusion": _CONFIGS,
    "verl_omni.workers.config.diffusion.model": _CONFIGS,
    "verl_omni.workers.config.diffusion.rollout": Offer("configs", _ROLLOUT_CONFIGS),
}
