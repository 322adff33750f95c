"""Which vLLM-Omni is installed, and whether it is one that we follow."""

import sys
from importlib.metadata import PackageNotFoundError, version

from adapterkit.errors import CannotRun

SUPPORTED = ("0.27", "0.28", "0.30")


def require_engine() -> None:
    try:
        vllm, omni = version("vllm"), version("vllm-omni")
    except PackageNotFoundError as error:
        raise CannotRun(f"{error.name} is not installed. Install it with: pip install 'adapterkit[vllm]'") from error
    if _minor(vllm) != _minor(omni):
        raise CannotRun(f"vllm-omni {omni} needs vllm {_minor(omni)}, but vllm {vllm} is installed")
    if _minor(omni) not in SUPPORTED:
        print(f"warning: vllm-omni {omni} is untested; adapterkit follows {', '.join(SUPPORTED)}", file=sys.stderr)


def _minor(release: str) -> str:
    return ".".join(release.split(".")[:2])
