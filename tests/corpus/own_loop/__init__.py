"""A sound edit adapter that owes nothing to the templates: its own loop, packed requests and step-wise execution."""

from .diffusers_training_adapter import EditModel
from .vllm_omni_rollout_adapter import EditRollout

__all__ = ["EditModel", "EditRollout"]
