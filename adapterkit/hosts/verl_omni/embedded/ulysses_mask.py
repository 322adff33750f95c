"""VeRL-Omni's patch for Qwen-Image's attention mask under Ulysses sequence parallelism."""

from typing import Any

import torch

ARCHITECTURES = ("QwenImagePipeline", "QwenImageEditPlusPipeline")
"""Only these names get the patch without asking for it."""

_PATCHED = "_verl_omni_ulysses_mask_patched"


def is_forced_on(architecture: str) -> bool:
    """Whether the host that runs, real or embedded, has applied the patch unasked."""
    from diffusers import QwenImageTransformer2DModel

    return architecture in ARCHITECTURES and hasattr(QwenImageTransformer2DModel.forward, _PATCHED)


def apply_qwen_image_ulysses_mask_fix() -> None:
    """Order the joint mask as the all-to-all orders the tokens: text then image, rank after rank."""
    from diffusers import QwenImageTransformer2DModel

    stock_forward = QwenImageTransformer2DModel.forward
    if hasattr(stock_forward, _PATCHED):
        return

    def forward(
        self: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor | None = None,
        encoder_hidden_states_mask: torch.Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        context = getattr(getattr(self, "_parallel_config", None), "context_parallel_config", None)
        ranks, text = getattr(context, "ulysses_degree", 1), encoder_hidden_states_mask
        if ranks > 1 and text is not None:
            image = hidden_states.new_ones(hidden_states.shape[:2], dtype=torch.bool)
            shards = zip(text.chunk(ranks, dim=1), image.chunk(ranks, dim=1), strict=False)
            joint = torch.cat([torch.cat(shard, dim=1) for shard in shards], dim=1)
            attention_kwargs, text = {**(attention_kwargs or {}), "attention_mask": joint[:, None, None]}, None
        kwargs.update(encoder_hidden_states_mask=text, attention_kwargs=attention_kwargs)
        return stock_forward(self, hidden_states, encoder_hidden_states=encoder_hidden_states, **kwargs)

    setattr(forward, _PATCHED, True)
    QwenImageTransformer2DModel.forward = forward
