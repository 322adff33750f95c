"""The vLLM platform under the portable one. vLLM loads it while still importing itself, before vLLM-Omni can load."""

from vllm.platforms.interface import UnspecifiedPlatform


class PortableBasePlatform(UnspecifiedPlatform):
    device_type = "cpu"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False
