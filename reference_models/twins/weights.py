"""Random weights under which every input of a model moves its output."""

import re

import torch

SPREAD = 0.1
# At unit gain, attention is nearly an average over all tokens, in which one word or one position hardly counts.
ATTENTION_GAIN = 2
QUERY_OR_VALUE = re.compile(r"(.*\.)?(to|norm|norm_added|add)_[qv](_proj)?")


@torch.no_grad()
def enliven(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Draw every parameter anew: a model's own initialisation leaves gates at zero and some tensors unset."""
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            parameter.normal_(*_mean_and_deviation(module, name, parameter), generator=generator)
            if name == "weight" and QUERY_OR_VALUE.fullmatch(path):
                parameter.mul_(ATTENTION_GAIN)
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
