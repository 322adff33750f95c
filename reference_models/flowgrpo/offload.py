"""Take a transformer's frozen weights off the GPU while it is idle."""

from functools import wraps
from typing import Any

import torch


def frozen_weights(module: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for name, weight in (*module.named_parameters(), *module.named_buffers()) if ".lora_" not in name]


def release(weights: list[torch.Tensor], device: str) -> None:
    """Free the weights' memory. Their shape, dtype and device stay, since pipelines and LoRA managers read those."""
    for weight in weights:
        weight.data = torch.zeros((), dtype=weight.dtype, device=device).expand(weight.shape)


def two_copies_crowd_the_gpu(module: torch.nn.Module) -> bool:
    """Whether a second copy of `module` would take over half of the memory that is left."""
    free, _ = torch.cuda.mem_get_info()
    return 2 * sum(weight.nbytes for weight in module.parameters()) > free


def take_turns(modules: list[torch.nn.Module], device: str) -> None:
    """Keep on `device` only the module that was called last. Frozen weights never change, so none is copied back."""
    weights = {module: frozen_weights(module) for module in modules}
    stored = {module: [weight.data.cpu() for weight in weights[module]] for module in modules}
    resident = None

    def on_demand(module: torch.nn.Module) -> None:
        forward = module.forward

        @wraps(forward)
        def fetch_and_run(*args: Any, **kwargs: Any) -> Any:
            nonlocal resident
            if resident is not module:
                for each in modules:
                    release(weights[each], device)
                for weight, value in zip(weights[module], stored[module], strict=True):
                    weight.data = value.to(device)
                resident = module
            return forward(*args, **kwargs)

        module.forward = fetch_and_run

    for module in modules:
        release(weights[module], device)
        on_demand(module)
