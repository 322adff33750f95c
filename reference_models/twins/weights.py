"""Random weights under which every input of a model moves its output."""

import torch

SPREAD = 0.1


@torch.no_grad()
def enliven(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Draw every parameter anew: a model's own initialisation leaves gates at zero and some tensors unset."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            parameter.normal_(*_mean_and_deviation(module, name, parameter), generator=generator)
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.track_running_stats:
            module.get_buffer("running_mean").normal_(0, 3 * SPREAD, generator=generator)
            module.get_buffer("running_var").uniform_(0.5, 2, generator=generator)


def _mean_and_deviation(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> tuple[float, float]:
    if isinstance(module, torch.nn.Embedding):
        return 0, 1
    if name == "gamma" or (name in ("weight", "scale") and parameter.ndim == 1):
        return 1, SPREAD
    if name == "bias" or parameter.ndim < 2:
        return 0, SPREAD
    return 0, parameter[0].numel() ** -0.5
