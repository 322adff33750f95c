"""The files of a VeRL-Omni integration."""

import dataclasses
import datetime
import os
import re
from pathlib import Path

from adapterkit import __version__
from adapterkit.reference_models.twins.profile import Profile
from adapterkit.scaffold import checkout, git, saved
from adapterkit.scaffold.plan import File, Files
from adapterkit.scaffold.render import render
from adapterkit.scaffold.target import Target, is_hub_id

PIPELINES = checkout.PIPELINES.parent


def package_dir(target: Target) -> Path:
    """Where the package goes, relative to the output folder."""
    name = Path(f"{target.slug}_flow_grpo")
    return PIPELINES / name if (target.out / checkout.PIPELINES).is_file() else name


def files(target: Target, profile: Profile, source: str | None = None, extends: str | None = None) -> Files:
    """`source` is the checkpoint that the package is for; `extends` a text-to-image adapter, as `module:Class`."""
    folder = package_dir(target)
    in_checkout = folder.parent == PIPELINES
    context = {
        "architecture": target.architecture,
        "stem": target.stem,
        "slug": target.slug,
        "command": target.command,
        "version": __version__,
        "today": datetime.date.today(),
        "package": folder.name,
        "package_dir": folder.as_posix(),
        "module": ".".join(folder.parts),
        "in_checkout": in_checkout,
        "training_class": f"{target.stem}FlowGRPO",
        "rollout_class": f"{target.architecture}WithLogProb",
        "agent_loop": f"{target.slug}_agent" if profile.needs_agent_loop else None,
        "extends": extends,
        "profile": profile,
        "recipe": profile.recipe,
        "height": profile.recipe.resolution,
        "width": profile.recipe.resolution,
        "model": None if source is None else _default_model(target, source, in_checkout),
        "twin_source": saved.configs_dir(target).as_posix() if source else profile.family,
    }
    rendered = render("verl_omni", context)
    return _wired_in(target, folder.name, rendered) if in_checkout else rendered


def _default_model(target: Target, source: str, in_checkout: bool) -> str | None:
    """A Hub id, or `./` and a folder that travels with the user's own project. Any other is no default for others."""
    if is_hub_id(source):
        return source
    folder, project = Path(os.path.abspath(source)), Path(os.path.abspath(target.out))
    if in_checkout or not folder.is_relative_to(project):
        return None
    relative = folder.relative_to(project)
    return None if git.ignored(project, [relative]) else saved.model_setting(relative)


def _wired_in(target: Target, package: str, rendered: Files) -> Files:
    edits = checkout.edited_files(target.out, package, target.slug)
    # Upstream's checks want its licence at the top of every Python file.
    comments = re.match(rb"(#.*\n)+", (target.out / checkout.PIPELINES).read_bytes())
    licence = comments[0] + b"\n" if comments else b""
    for path, file in rendered.items():
        if path.suffix == ".py":
            rendered[path] = dataclasses.replace(file, content=licence + file.content)
    links = checkout.links(target.out, target.slug)
    return (
        rendered
        | {path: File(text.encode(), is_edit=True) for path, text in edits.items()}
        | {path: File(bytes(destination), is_link=True) for path, destination in links.items()}
    )
