"""The trainable LoRA and its optimizer, as plain named tensors whether or not they are sharded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import safetensors.torch
import torch
from peft.tuners.lora import LoraLayer

from adapterkit.errors import CannotRun
from adapterkit.reference_models.flowgrpo.ranks import placed_like, whole

ADAPTER = "default"
MAX_GRAD_NORM = 1.0
WEIGHT_DECAY = 1e-4


class Lora:
    def __init__(self, module: torch.nn.Module, learning_rate: float) -> None:
        self.layers = [layer for layer in module.modules() if isinstance(layer, LoraLayer)]
        self.scale: float = self.layers[0].scaling[ADAPTER]
        """Alpha over rank."""
        self.parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.optimizer = torch.optim.AdamW(self.parameters.values(), learning_rate, weight_decay=WEIGHT_DECAY)

    def clip_gradients(self) -> float:
        """Return the norm that they had."""
        return whole(torch.nn.utils.clip_grad_norm_(self.parameters.values(), MAX_GRAD_NORM)).item()

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Inside, the transformer is the base model."""
        for layer in self.layers:
            layer.enable_adapters(False)
        yield
        for layer in self.layers:
            layer.enable_adapters(True)

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: whole(weight).to("cpu", copy=True) for name, weight in self.parameters.items()}

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, weight in self.parameters.items():
            weight.copy_(placed_like(weights[name], weight))

    def state(self) -> dict[str, torch.Tensor]:
        """The weights, and the optimizer's tensors under `weight/key`."""
        moments = {
            f"{name}/{key}": whole(value).cpu()
            for name, weight in self.parameters.items()
            for key, value in self.optimizer.state[weight].items()
        }
        return {**self.weights(), **moments}

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        saved = {name: value.shape for name, value in state.items() if "/" not in name}
        if saved != {name: weight.shape for name, weight in self.parameters.items()}:
            raise CannotRun("the checkpoint's LoRA does not fit: the model or its lora_targets have changed since")
        self.set_weights(state)
        for entry, value in state.items():
            name, _, key = entry.partition("/")
            if key:
                weight = self.parameters[name]
                self.optimizer.state[weight][key] = placed_like(value, weight) if value.ndim else value

    def for_diffusers(self) -> bytes:
        """The file that `load_lora_weights` reads. The scale is folded in, so that it needs no config."""
        tensors = {
            "transformer." + name.replace(f".{ADAPTER}.", "."): weight * self.scale if ".lora_B." in name else weight
            for name, weight in self.weights().items()
        }
        return safetensors.torch.save(tensors, {"format": "pt"})
