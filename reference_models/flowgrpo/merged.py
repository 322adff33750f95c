"""LoRA layers that cost one matrix product: the update lies in a copy of the weight, renewed after each step."""

from functools import cache
from typing import Any

import torch
from peft.tuners.lora import Linear

from adapterkit.reference_models.flowgrpo.lora import ADAPTER, Lora


def merge(lora: Lora) -> None:
    """Turn the LoRA's linear layers into `MergedLinear`, and keep them in step with the optimizer."""
    layers: list[Any] = [layer for layer in lora.layers if type(layer) is Linear]
    noise = cache(rounding_noise)

    def renew(*_: object) -> None:
        for layer in layers:
            layer.renew(noise(layer.weight.shape, layer.weight.device))

    for layer in layers:
        layer.__class__ = MergedLinear
    renew()
    lora.optimizer.register_step_post_hook(renew)


def rounding_noise(shape: torch.Size, device: torch.device) -> torch.Tensor:
    """Fixed, so that equal LoRAs give equal weights."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randint(2**16, shape, generator=generator, dtype=torch.int32, device=device)


def round_without_bias(exact: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """fp32 to bf16, which is its upper half: away from zero with a probability equal to the fraction cut off.

    Rounding to the nearest would drop every change under half of bf16's spacing, which early in a run is most of them.
    """
    return (exact.view(torch.int32) + noise).view(torch.bfloat16)[..., 1::2].contiguous()


class MergedLinear(Linear):
    @torch.no_grad()
    def renew(self, noise: torch.Tensor) -> None:
        base, down, up = self.base_layer.weight, self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight
        exact = torch.addmm(base.float(), up, down, alpha=self.scaling[ADAPTER])
        weight = round_without_bias(exact, noise) if base.dtype == torch.bfloat16 else exact
        self.operands = weight, down.to(base.dtype), up.to(base.dtype)

    def forward(self, x: torch.Tensor) -> Any:
        if self.disable_adapters:
            return self.base_layer(x)
        learned = self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight
        inputs = x, *learned, *self.operands, self.base_layer.bias, self.scaling[ADAPTER]
        return _MergedProduct.apply(*inputs)  # type: ignore[no-untyped-call]


class _MergedProduct(torch.autograd.Function):
    """`x (W + scale up down)^T + bias` from the merged weight, with the gradients of the unmerged expression."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        x, _learned_down, _learned_up, weight, down, up, bias, ctx.scale = inputs
        ctx.save_for_backward(x, weight, down, up)
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, down, up = (tensor.to(gradient.dtype) for tensor in ctx.saved_tensors)
        inputs, outputs = x.flatten(0, -2), gradient.flatten(0, -2)
        down_gradient = ((outputs @ up).T @ inputs).float() * ctx.scale
        up_gradient = (outputs.T @ (inputs @ down.T)).float() * ctx.scale
        return gradient @ weight, down_gradient, up_gradient, None, None, None, None, None
