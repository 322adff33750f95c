"""A vLLM-Omni platform made of plain torch: one device, gloo and SDPA attention."""

from typing import Any

import torch
from vllm_omni.platforms.interface import UnspecifiedOmniPlatform

from adapterkit.hosts.vllm import plugin


class PortablePlatform(UnspecifiedOmniPlatform):
    dist_backend = "gloo"

    @classmethod
    def get_torch_device(cls, local_rank: int | None = None) -> torch.device:
        if plugin.portable_device == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    @classmethod
    def get_device_count(cls) -> int:
        return 1

    @classmethod
    def get_diffusion_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        from vllm_omni.diffusion.attention.backends import sdpa

        # Despite its name it is plain torch. A subclass would not do: fp32 attention falls back on this very class.
        sdpa.SDPAImpl.forward = sdpa.SDPAImpl.forward_cuda
        return f"{sdpa.__name__}.SDPABackend"

    @classmethod
    def supports_torch_inductor(cls) -> bool:
        return False

    @classmethod
    def is_initialized(cls) -> bool:
        return False

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """The process has chosen its device before the engine starts."""

    @classmethod
    def synchronize(cls) -> None:
        """All work runs on one stream."""

    @classmethod
    def empty_cache(cls) -> None:
        """Training shares the allocator, and would only fill it again."""
