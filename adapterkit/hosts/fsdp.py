"""What FSDP does to a module's calls, for hosts that run without it."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def cast_inputs_like_fsdp(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """Under mixed precision every floating input is rounded, position ids and timesteps included."""

    def cast(_: torch.nn.Module, *inputs: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)

    module.register_forward_pre_hook(cast, with_kwargs=True)
