"""vLLM-Omni's SDPA attention, for a platform that it does not list."""

from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl


class PortableAttentionImpl(SDPAImpl):
    forward = SDPAImpl.forward_cuda  # plain torch, despite its name


class PortableAttention(SDPABackend):
    @staticmethod
    def get_impl_cls() -> type[PortableAttentionImpl]:
        return PortableAttentionImpl
