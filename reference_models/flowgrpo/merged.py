"""LoRA layers that cost one matrix product: the update lies in a copy of the weight, renewed after each step."""

from typing import Any

import torch
from peft.tuners.lora import Linear

from adapterkit.reference_models.flowgrpo.lora import Lora

ADAPTER = "default"


def merge(lora: Lora) -> None:
    """Turn the LoRA's linear layers into `MergedLinear`, and keep them in step with the optimizer."""
    layers: list[Any] = [layer for layer in lora.layers if type(layer) is Linear]
    noise = {weight.shape: rounding_noise(weight) for weight in {x.weight.shape: x.weight for x in layers}.values()}

    def renew(*_: object) -> None:
        for layer in layers:
            layer.renew(noise[layer.weight.shape])

    for layer in layers:
        layer.__class__ = MergedLinear
    renew()
    lora.optimizer.register_step_post_hook(renew)


def rounding_noise(weight: torch.Tensor) -> torch.Tensor:
    """Fixed, so that equal LoRAs give equal weights."""
    generator = torch.Generator(weight.device).manual_seed(0)
    return torch.randint(2**16, weight.shape, generator=generator, dtype=torch.int32, device=weight.device)


def round_without_bias(exact: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """fp32 to bf16, away from zero with a probability equal to the fraction cut off.

    Rounding to the nearest would drop every change under half of bf16's spacing, which early in a run is most of them.
    """
    return ((exact.view(torch.int32) + noise) & -(2**16)).view(torch.float32).bfloat16()


class MergedLinear(Linear):
    @torch.no_grad()
    def renew(self, noise: torch.Tensor) -> None:
        base, scale = self.base_layer.weight, self.scaling[ADAPTER]
        down, up = self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight
        exact = torch.addmm(base.float(), up, down, alpha=scale)
        self.merged_weight = round_without_bias(exact, noise) if base.dtype == torch.bfloat16 else exact
        self.scaled_down, self.scaled_up = (down * scale).to(base.dtype), (up * scale).to(base.dtype)

    def forward(self, x: torch.Tensor) -> Any:
        if self.disable_adapters:
            return self.base_layer(x)
        factors = self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight
        return _MergedProduct.apply(
            x, *factors, self.merged_weight, self.base_layer.bias, self.scaled_down, self.scaled_up
        )


class _MergedProduct(torch.autograd.Function):
    """`x (W + s up down)^T + bias` from the merged weight, with the gradients of the unmerged expression."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        x, _down, _up, merged_weight, bias, scaled_down, scaled_up = inputs
        ctx.save_for_backward(x, merged_weight, scaled_down, scaled_up)
        return torch.nn.functional.linear(x, merged_weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, merged_weight, scaled_down, scaled_up = ctx.saved_tensors
        inputs, outputs = x.flatten(0, -2).to(gradient.dtype), gradient.flatten(0, -2)
        down_gradient = (outputs @ scaled_up).T @ inputs
        up_gradient = outputs.T @ (inputs @ scaled_down.T)
        return gradient @ merged_weight, down_gradient.float(), up_gradient.float(), None, None, None, None
