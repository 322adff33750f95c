"""Give the training transformer its LoRA, and its place in memory."""

import torch

from adapterkit.hosts.policy import Policy
from adapterkit.reference_models.flowgrpo import offload
from adapterkit.reference_models.flowgrpo.attention import fix_gradient_layout
from adapterkit.reference_models.flowgrpo.blocks import recompute_blocks
from adapterkit.reference_models.flowgrpo.lora import Lora
from adapterkit.reference_models.flowgrpo.ranks import Ranks, shard
from adapterkit.reference_models.flowgrpo.settings import Settings


def prepare_lora(policy: Policy, settings: Settings, ranks: Ranks) -> Lora:
    engine_copy, module, device = policy.rollout_module, policy.module, policy.setup.device
    torch.manual_seed(settings.seed)
    policy.add_lora(settings.lora_rank, settings.lora_alpha, policy.model.recipe.lora_targets)
    for weight in module.parameters():
        if weight.requires_grad:  # In bf16 most of Adam's small steps would round to nothing.
            weight.data = weight.data.float()
    if device == "cuda":
        fix_gradient_layout()
    if settings.gradient_checkpointing:
        recompute_blocks(module)
    if ranks.count > 1:
        shard(module, device, ranks)
    elif device == "cuda" and engine_copy is not module and offload.two_copies_crowd_the_gpu(module):
        offload.take_turns([engine_copy, module], device)
    module.to(device)
    return Lora(module, settings.learning_rate)
