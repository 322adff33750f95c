"""The vLLM-Omni releases that we follow, and all that differs between them."""

import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from packaging.version import Version

from adapterkit.errors import CannotRun


@dataclass(frozen=True)
class Release:
    diffusers: str
    warm_up_steps: int


RELEASES = {
    "0.27": Release(diffusers="0.38", warm_up_steps=1),
    "0.28": Release(diffusers="0.40", warm_up_steps=1),
    "0.30": Release(diffusers="0.40", warm_up_steps=2),
}


def require_engine() -> None:
    try:
        vllm, omni, diffusers = version("vllm"), version("vllm-omni"), version("diffusers")
    except PackageNotFoundError as error:
        raise CannotRun(f"{error.name} is not installed. Install it with: pip install 'adapterkit[vllm]'") from error
    if _minor(vllm) != _minor(omni):
        raise CannotRun(f"vllm-omni {omni} needs vllm {_minor(omni)}, but vllm {vllm} is installed")
    if _minor(omni) not in RELEASES:
        print(f"warning: vllm-omni {omni} is untested; adapterkit follows {', '.join(RELEASES)}", file=sys.stderr)
    elif _minor(diffusers) != (wanted := installed().diffusers):
        print(f"warning: vllm-omni {omni} is made for diffusers {wanted}, not {diffusers}", file=sys.stderr)


def installed() -> Release:
    """An untested release is taken to be like the newest."""
    return RELEASES.get(_minor(version("vllm-omni")), [*RELEASES.values()][-1])


def diffusers_builds_joint_mask() -> bool:
    """Since 0.40 it orders the mask for Ulysses itself, and raises when VeRL-Omni's patch hands it one."""
    return Version(version("diffusers")).release >= (0, 40)


def finished_media(output: Any, config: Any, params: Any) -> Any:
    """Since 0.30, a pipeline may return typed media, which skips its post-processor. None if it did not."""
    if getattr(output, "media", None) is None:
        return None
    from vllm_omni.diffusion.postprocess.device_reduction import prepare_diffusion_media_for_transport
    from vllm_omni.diffusion.postprocess.media import finalize_diffusion_media

    media = prepare_diffusion_media_for_transport(output.media, od_config=config, sampling_params=params)
    return finalize_diffusion_media(media, sampling_params=params)


def _minor(release: str) -> str:
    return ".".join(release.split(".")[:2])
