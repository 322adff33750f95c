"""From the options of `new` to the files that it will write."""

import keyword
import re
import shlex
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.hosts.unirl import require_unirl
from adapterkit.records import Host
from adapterkit.reference_models.twins.checkpoint import Checkpoint, open_checkpoint
from adapterkit.reference_models.twins.profile import Profile, load_profile, stored_profile, stored_profiles
from adapterkit.scaffold import saved, unirl, verl_omni
from adapterkit.scaffold.plan import Files
from adapterkit.scaffold.summary import summary
from adapterkit.scaffold.target import Target

DEFAULT_FAMILIES = {False: "QwenImagePipeline", True: "QwenImageEditPlusPipeline"}
"""By whether the model edits."""


@dataclass(frozen=True)
class Request:
    """Each field is the command-line option of that name; `source` is `--from`."""

    name: str
    out: Path = Path()
    like: str | None = None
    source: str | None = None
    pipeline: str | None = None
    rollout_base: str | None = None
    profile: Path | None = None
    extends: str | None = None
    mode: str | None = None
    host: Host = "verl-omni"

    def __post_init__(self) -> None:
        for option, value in self._options().items():
            if not value:
                raise CannotRun(f"{option} is empty")
            names = re.split("[.:]", value)
            is_reference = re.fullmatch(r"[\w.]+:\w+", value, re.ASCII) and all(map(str.isidentifier, names))
            is_reference = is_reference and not any(map(keyword.iskeyword, names))
            if option in ("--pipeline", "--rollout-base", "--extends") and not is_reference:
                raise CannotRun(f"{option} takes module:Class, not {value!r}")
        if self.like and (self.source or self.profile):
            raise CannotRun(f"--like and {'--from' if self.source else '--profile'} exclude each other")
        if (self.pipeline or self.rollout_base) and not (self.source or self.profile):
            raise CannotRun("--pipeline and --rollout-base need the checkpoint to trace: add --from CHECKPOINT")
        if self.host == "unirl" and (self.extends or self.rollout_base):
            raise CannotRun("--extends and --rollout-base are for --host verl-omni")

    def _options(self) -> dict[str, str]:
        options = {
            "--like": self.like,
            "--from": self.source,
            "--pipeline": self.pipeline,
            "--rollout-base": self.rollout_base,
            "--profile": self.profile,
            "--extends": self.extends,
            "--mode": self.mode,
            "--host": None if self.host == Request.host else self.host,
        }
        return {option: str(value) for option, value in options.items() if value is not None}

    @property
    def target(self) -> Target:
        words = [word for option in self._options().items() for word in option]
        return Target(self.name, self.out, shlex.join(["adapterkit", "new", self.name, *words]))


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

    def files(self) -> Files:
        request, target = self.request, self.request.target
        if self.profile is None:
            return unirl.language_files(target, str(request.source))
        if request.host == "unirl":
            package, files = unirl.package_dir(target), unirl.files(target, self.profile, request.source)
        else:
            package = verl_omni.package_dir(target)
            files = verl_omni.files(target, self.profile, request.source, request.extends)
        if request.source or request.profile:
            files |= saved.files(target, package.name, self.profile, self.checkpoint)
        return files

    def standalone(self, folder: Path) -> "Draft":
        """The same package for an empty folder, where it needs neither a checkout nor an adapter to extend."""
        return replace(self, request=replace(self.request, out=folder, extends=None))


def draft(request: Request) -> Draft:
    target = request.target
    if request.host == "unirl":
        require_unirl()
        if request.source and _is_language_model(request.source):
            command = shlex.join(["adapterkit", "verify", "--model", request.source])
            return Draft(
                request, None, notes=[f"verify runs a tiny twin. For real weights, if they are small: {command}"]
            )
    made = _from_own_model(request, target) if request.source or request.profile else _from_family(request, target)
    assert made.profile
    if request.mode and made.profile.takes_images != (request.mode == "edit"):
        raise CannotRun(f"{made.profile.family} has no {request.mode} mode")
    if request.extends and not made.profile.takes_images:
        raise CannotRun(f"--extends adds a condition image, and {made.profile.family} takes none: choose with --like")
    return made


def _from_family(request: Request, target: Target) -> Draft:
    edit = request.mode == "edit" if request.mode else target.suggests_editing or bool(request.extends)
    if request.name in stored_profiles():
        if request.like not in (None, request.name):
            raise CannotRun(f"{request.name} is a family of its own, and cannot be --like {request.like}")
        return Draft(request, stored_profile(request.name, edit))
    if not request.like and _diffusers_exports(request.name):
        raise CannotRun(f"{request.name} is a diffusers pipeline with no stored profile: add --from CHECKPOINT")
    profile = stored_profile(request.like or DEFAULT_FAMILIES[edit], edit)
    port = " --rollout-base module:Class" if request.host == "verl-omni" else f" --host {request.host}"
    notes = [
        f"{request.name} starts from {profile.family}" + ("." if request.like else " (--like chooses another)."),
        "To point it at your own pipeline, have that traced:",
        f"  adapterkit new {request.name} --force --from CHECKPOINT --pipeline module:Class{port}",
    ]
    return Draft(request, profile, notes=notes)


def _diffusers_exports(name: str) -> bool:
    """Read, not imported: `new` loads no torch unless it traces."""
    spec = find_spec("diffusers")
    return bool(name.endswith("Pipeline") and spec and f'"{name}"' in Path(str(spec.origin)).read_text("utf-8"))


def _from_own_model(request: Request, target: Target) -> Draft:
    checkpoint = open_checkpoint(request.source, weights=False) if request.source else None
    if request.profile:
        named = {"pipeline": request.pipeline, "rollout_base": request.rollout_base}
        profile = load_profile(request.profile).model_copy(update={key: x for key, x in named.items() if x})
        notes = [f"Read {request.profile}:", *summary(profile)]
    else:
        from adapterkit.scaffold.tracing import trace

        assert checkpoint
        edit = request.mode == "edit" if request.mode else target.suggests_editing or bool(request.extends) or None
        profile = trace(checkpoint, request.host, request.pipeline, request.rollout_base, edit)
        notes = [f"Traced a tiny twin of {request.source}:", *summary(profile)]
    if checkpoint and checkpoint.class_name != request.name and request.host == "verl-omni":
        notes.append(
            f"The checkpoint's _class_name is {checkpoint.class_name}. VeRL-Omni finds the package only once "
            f"model_index.json says {request.name}, as the saved copy does."
        )
    is_untried = not request.profile and profile not in stored_profiles().values()
    return Draft(request, profile, checkpoint, notes, is_untried)


def _is_language_model(source: str) -> bool:
    from adapterkit.reference_models.twins.language import is_language_checkpoint

    return is_language_checkpoint(source)
