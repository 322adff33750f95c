"""A transformer's blocks: the units that are sharded, compiled and recomputed."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint


def repeated_blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The members of the outermost module lists."""
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in repeated_blocks(child)]


def recompute_blocks(module: torch.nn.Module) -> None:
    """Gradient checkpointing: keep only each block's inputs, and run it again in the backward pass."""
    for block in repeated_blocks(module):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def compile_blocks(module: torch.nn.Module) -> None:
    """Blocks of one kind share their compiled code, so this costs a few blocks' compilation, whatever the depth."""
    # Each kind of block needs a variant for each gradient mode and for prompts of changing length.
    torch._dynamo.config.recompile_limit = 64
    for block in repeated_blocks(module):
        # Launching a block's kernels takes about as long as running them, so the checks between them count.
        block.forward = torch.compile(block.forward, options={"size_asserts": False})
