"""From the options of `new` to the files that it will write."""

import shlex
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.hosts.unirl import require_unirl
from adapterkit.reference_models.twins.checkpoint import Checkpoint, open_checkpoint
from adapterkit.reference_models.twins.profile import Profile, load_profile, stored_profile, stored_profiles
from adapterkit.scaffold import pyproject, rivals, saved, unirl, verl_omni
from adapterkit.scaffold.plan import Files
from adapterkit.scaffold.request import Request
from adapterkit.scaffold.summary import summary

DEFAULT_FAMILIES = {False: "QwenImagePipeline", True: "QwenImageEditPlusPipeline"}
"""By whether the model edits."""


@dataclass(frozen=True)
class Draft:
    request: Request
    profile: Profile | None
    """None for a language model."""
    checkpoint: Checkpoint | None = None
    notes: list[str] = field(default_factory=list)
    """What the user should know, line by line."""
    is_untried: bool = False
    """Whether the profile was traced, and is none of those that adapterkit's own tests run."""

    def __post_init__(self) -> None:
        request, profile = self.request, self.profile
        if profile and request.mode and profile.takes_images != request.edit:
            raise CannotRun(f"{profile.family} has no {request.mode} mode")
        if profile and request.extends and not profile.takes_images:
            raise CannotRun(f"--extends adds a condition image, and {profile.family} takes none: choose with --like")

    def files(self) -> Files:
        request, target = self.request, self.request.target
        if self.profile is None:
            return unirl.language_files(target, str(request.source))
        package = package_dir(request)
        if request.host == "unirl":
            files = unirl.files(target, self.profile, request.source)
        else:
            files = verl_omni.files(target, self.profile, request.source, request.extends)
        if request.source or request.profile:
            return files | saved.files(target, package.name, self.profile, self.checkpoint)
        return files | saved.without_entry(target, package.name)

    def standalone(self, folder: Path) -> "Draft":
        """The same package for an empty folder, where it needs neither a checkout nor an adapter to extend."""
        return replace(self, request=replace(self.request, out=folder, extends=None))


def package_dir(request: Request) -> Path:
    """Where the package goes, relative to the output folder."""
    return unirl.package_dir(request.target) if request.host == "unirl" else verl_omni.package_dir(request.target)


def draft(request: Request) -> Draft:
    _require_room(request)
    made = _draft(request)
    return replace(made, notes=[*made.notes, *_shadowing(request)])


def _require_room(request: Request) -> None:
    if request.host == "verl-omni":
        rivals.require_free_key(request.target, package_dir(request))
    rivals.require_free_name(request.target, package_dir(request))
    if request.source or request.profile:
        pyproject.require_nothing_hidden(request.out)


def _shadowing(request: Request) -> list[str]:
    """`external_lib` is VeRL-Omni's own way to run another adapter, and leaves the installed one as it is."""
    is_external = request.host == "verl-omni" and package_dir(request).parent == Path()
    if not is_external or not (rival := rivals.installed_rival(request.target)):
        return []
    return [
        f"The installed VeRL-Omni has its own adapter for {request.name}, in {rival.parent}. "
        "Yours takes its place only in runs that name yours as external_lib, as its launch script does."
    ]


def _draft(request: Request) -> Draft:
    if request.host == "unirl":
        require_unirl()
        if request.source and _is_language_model(request.source):
            command = shlex.join(["adapterkit", "verify", "--model", request.source])
            return Draft(request, None, notes=[f"verify runs a tiny twin. For small real weights: {command}"])
    if request.profile:
        return _from_file(request, request.profile)
    return _from_trace(request, request.source) if request.source else _from_family(request)


def _from_family(request: Request) -> Draft:
    edit = bool(request.edit)
    if request.name in stored_profiles():
        if request.like not in (None, request.name):
            raise CannotRun(f"{request.name} is a family of its own, and cannot be --like {request.like}")
        return Draft(request, stored_profile(request.name, edit))
    if not request.like and _diffusers_exports(request.name):
        raise CannotRun(f"{request.name} is a diffusers pipeline with no stored profile: add --from CHECKPOINT")
    profile = stored_profile(request.like or DEFAULT_FAMILIES[edit], edit)
    notes = [
        f"{request.name} starts from {profile.family}" + ("." if request.like else " (--like chooses another)."),
        "To point it at your own pipeline, have that traced. This replaces the files, and keeps copies of them:",
        f"  {request.tracing_command}",
    ]
    return Draft(request, profile, notes=notes)


def _diffusers_exports(name: str) -> bool:
    """Read, not imported: `new` loads no torch unless it traces."""
    spec = find_spec("diffusers")
    return bool(name.endswith("Pipeline") and spec and f'"{name}"' in Path(str(spec.origin)).read_text("utf-8"))


def _from_file(request: Request, file: Path) -> Draft:
    named = {"pipeline": request.pipeline, "rollout_base": request.rollout_base}
    profile = load_profile(file).model_copy(update={key: value for key, value in named.items() if value})
    checkpoint = open_checkpoint(request.source, weights=False) if request.source else None
    return Draft(request, profile, checkpoint, [f"Read {file}:", *summary(profile), *_renaming(request, checkpoint)])


def _from_trace(request: Request, source: str) -> Draft:
    checkpoint = open_checkpoint(source, weights=False)
    from adapterkit.scaffold.tracing import trace  # slow to import, so bad input is refused first

    profile = trace(checkpoint, request.host, request.pipeline, request.rollout_base, request.edit)
    notes = [f"Traced a tiny twin of {source}:", *summary(profile), *_renaming(request, checkpoint)]
    return Draft(request, profile, checkpoint, notes, is_untried=profile not in stored_profiles().values())


def _renaming(request: Request, checkpoint: Checkpoint | None) -> list[str]:
    if checkpoint is None or checkpoint.class_name == request.name or request.host != "verl-omni":
        return []
    return [
        f"The checkpoint's _class_name is {checkpoint.class_name}. VeRL-Omni finds the package only once "
        f"model_index.json says {request.name}, as the saved copy does."
    ]


def _is_language_model(source: str) -> bool:
    from adapterkit.reference_models.twins.language import is_language_checkpoint

    return is_language_checkpoint(source)
