"""Entry points for vLLM's platform plugins.

Every vLLM process on the machine calls these, so they import nothing and decline until `activate` has run in this
very process. An environment variable would leak into servers that the user's code starts.
"""

import os
from importlib.util import find_spec
from pathlib import Path

portable_device: str | None = None


def activate(device: str) -> None:
    """Choose the platform for `device`. vLLM fixes it at first use, so call this before importing vLLM."""
    global portable_device
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    # One of vLLM's quantisation libraries would start a C++ build at import, which takes a core and outlives us.
    os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")
    if device == "cpu" or not _has_cuda_kernels():
        portable_device = device


def _has_cuda_kernels() -> bool:
    spec = find_spec("vllm")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("_C_stable_libtorch*.so")))


def vllm_platform() -> str | None:
    return portable_device and "adapterkit.hosts.vllm.base_platform.PortableBasePlatform"


def omni_platform() -> str | None:
    return portable_device and "adapterkit.hosts.vllm.platform.PortablePlatform"
