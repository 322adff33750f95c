"""The files of a VeRL-Omni integration."""

from pathlib import Path

from adapterkit import __version__
from adapterkit.reference_models.twins.profile import Profile
from adapterkit.scaffold.plan import Files
from adapterkit.scaffold.render import render
from adapterkit.scaffold.target import Target

CHECKOUT_PIPELINES = Path("verl_omni/pipelines")


def package_dir(target: Target) -> Path:
    """Where the package goes, relative to the output folder."""
    name = Path(f"{target.slug}_flow_grpo")
    return CHECKOUT_PIPELINES / name if (target.out / CHECKOUT_PIPELINES / "model_base.py").is_file() else name


def files(target: Target, profile: Profile, extends: str | None = None) -> Files:
    folder = package_dir(target)
    context = {
        "architecture": target.architecture,
        "stem": target.stem,
        "slug": target.slug,
        "command": target.command,
        "version": __version__,
        "package": folder.name,
        "package_dir": folder.as_posix(),
        "module": ".".join(folder.parts),
        "in_checkout": folder.parent == CHECKOUT_PIPELINES,
        "training_class": f"{target.stem}FlowGRPO",
        "rollout_class": f"{target.architecture}WithLogProb",
        "agent_loop": f"{target.slug}_agent" if profile.needs_agent_loop else None,
        "extends": extends,
        "profile": profile,
        "recipe": profile.recipe,
        "height": profile.recipe.resolution,
        "width": profile.recipe.resolution,
    }
    return render("verl_omni", context)
