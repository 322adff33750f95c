"""The route by which VeRL-Omni sends a LoRA to the engine: tensors in memory, through the engine's own manager."""

from typing import Any

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm_omni.diffusion.lora.manager import DiffusionLoRAManager
from vllm_omni.lora.request import LoRARequest

REQUEST = LoRARequest(lora_name="policy", lora_int_id=1, lora_path="in-memory")


class TensorLoraManager(DiffusionLoRAManager):
    def load(self, tensors: dict[str, torch.Tensor], peft_config: dict[str, Any]) -> None:
        """Replace the active LoRA. As in the engine, a tensor whose name matches no layer is dropped in silence."""
        if rename := getattr(self.pipeline, "map_lora_update_to_engine", None):
            tensors, peft_config = rename(tensors, peft_config)
        self._update = tensors, peft_config
        self.remove_adapter(REQUEST.lora_int_id)
        self.set_active_adapter(REQUEST)

    def _load_adapter(self, lora_request: LoRARequest) -> tuple[LoRAModel, PEFTHelper]:
        tensors, peft_config = self._update
        helper = PEFTHelper.from_dict(peft_config)
        model = LoRAModel.from_lora_tensors(lora_request.lora_int_id, tensors, helper, device="cpu", dtype=self.dtype)
        for layer in model.loras.values():
            layer.optimize()  # folds alpha / rank into the weights
        return model, helper
