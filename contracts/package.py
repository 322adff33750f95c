"""The package imports, registers and loads."""

from __future__ import annotations

import hashlib
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract

if TYPE_CHECKING:
    import torch

    from adapterkit.contracts.subject import Subject
    from adapterkit.hosts.verl_omni.adapters import Adapters

FILES = ("__init__.py", "diffusers_training_adapter.py", "vllm_omni_rollout_adapter.py")


def _adapters(subject: Subject) -> Adapters:
    from adapterkit.hosts.verl_omni.adapters import import_package

    return import_package(subject.setup.package)


@contract("imports", remedy="Mend the line that the traceback names.")
def imports(subject: Subject) -> None:
    """The package imports.

    The host imports it in every worker at start-up, so one bad line stops the whole job.
    """
    package = subject.setup.package
    if package.host == "unirl":
        import_module("adapterkit.hosts.unirl.policy").import_package(package)
    elif keys := _adapters(subject).keys:
        subject.keys = keys
        _adapters(subject).sde_key()


@contract("package-files", remedy="Name the files as the guide does.", after=("imports",), hosts=VERL_OMNI)
def package_files(subject: Subject) -> None:
    """The package has the guide's three files.

    Reviewers, and packages that extend this one, look for each adapter under its usual name.
    """
    if missing := [name for name in FILES if not (subject.setup.package.path / name).is_file()]:
        raise Violation(f"the package lacks {' and '.join(missing)}")


@contract(
    "registry",
    remedy="Give both @register decorators the `_class_name` of model_index.json and the same algorithm, and import "
    "both adapters in __init__.py.",
    after=("package-files",),
    hosts=VERL_OMNI,
)
def registry(subject: Subject) -> None:
    """Both registries resolve the checkpoint's `_class_name` to this package.

    With no rollout adapter under that key the server falls back to the stock pipeline, which returns no trajectory.
    """
    from verl_omni.pipelines.model_base import DiffusionModelBase, VllmOmniPipelineBase

    adapters = _adapters(subject)
    if not adapters.keys or adapters.training.keys() != adapters.rollout.keys():
        found = f"training: {sorted(adapters.training) or 'nothing'}\nrollout: {sorted(adapters.rollout) or 'nothing'}"
        raise Violation("importing the package does not register both adapters under one key", found)
    policy = subject.verl
    key = (policy.model.architecture, policy.algorithm)
    if key not in adapters.keys:
        raise Violation(f"the checkpoint is a {key[0]}, but the package registers {sorted(adapters.keys)}")
    if not issubclass(policy.training_adapter, DiffusionModelBase) or inspect.isabstract(policy.training_adapter):
        missing = ", ".join(sorted(getattr(policy.training_adapter, "__abstractmethods__", ["the base class"])))
        raise Violation(f"the training adapter is no whole DiffusionModelBase: it lacks {missing}")
    path = VllmOmniPipelineBase.get_pipeline_path(*key)
    if "<locals>" in path or pkgutil.resolve_name(path) is not policy.rollout_adapter:
        raise Violation(f"the engine imports the rollout adapter as {path}, which is not the registered class")


@contract("exports", remedy="List both adapters in `__all__`.", after=("registry",), hosts=VERL_OMNI)
def exports(subject: Subject) -> None:
    """`__init__.py` exports both adapters in `__all__`.

    `verl_omni.pipelines` star-imports each package and extends its own `__all__` from it.
    """
    adapters = _adapters(subject)
    names = getattr(adapters.module, "__all__", ())
    if undefined := [name for name in names if not hasattr(adapters.module, name)]:
        raise Violation(f"__all__ lists {', '.join(undefined)}, which the package does not define")
    exported = [getattr(adapters.module, name) for name in names]
    for adapter in (*adapters.training.values(), *adapters.rollout.values()):
        if adapter not in exported:
            raise Violation(f"__all__ does not export {adapter.__name__}")


@contract("wired", remedy="Import the package in verl_omni/pipelines/__init__.py.", after=("imports",), hosts=VERL_OMNI)
def wired(subject: Subject) -> None:
    """Inside a checkout, importing `verl_omni.pipelines` registers the package.

    Nothing else imports it in the engine's process, so its decorators would never run there.
    """
    if not subject.setup.package.module.startswith("verl_omni."):
        raise NotApplicable("outside a VeRL-Omni checkout, the recipe loads the package through external_lib")
    if not _adapters(subject).wired:
        raise Violation("verl_omni/pipelines/__init__.py does not import the package")


@contract(
    "i2i-base",
    remedy="Inherit DiffusionI2IModelBase, before any text-to-image adapter.",
    after=("registry",),
    hosts=VERL_OMNI,
)
def i2i_base(subject: Subject) -> None:
    """The training adapter of an image-conditioned model inherits `DiffusionI2IModelBase`.

    The dispatcher calls `prepare_condition` and `inject_condition` on no other class, so training would see no image.
    """
    subject.needs_images()
    if not subject.verl.injects_condition:
        raise Violation("the training adapter is no DiffusionI2IModelBase", where=subject.verl.training_adapter)


@contract(
    "processor-files",
    remedy="Write a file only if it is missing, and return the same folder each time.",
    after=("registry",),
    hosts=VERL_OMNI,
)
def processor_files(subject: Subject) -> None:
    """`prepare_processor_files` gives the same result when it runs again.

    The driver calls it at every start, on a checkpoint that an earlier run has already prepared.
    """
    from adapterkit.hosts.model import scratch_copy

    copy = scratch_copy(subject.policy.model.path, subject.setup.workdir)
    prepare = subject.verl.training_adapter.prepare_processor_files
    outcomes = []
    for _ in range(2):
        folder = prepare(str(copy))
        if folder is not None and not Path(folder).is_dir():
            raise Violation(f"prepare_processor_files returned {folder!r}, which is no folder", where=prepare)
        outcomes.append((_digests(copy), folder and _digests(Path(folder))))
    if outcomes[0] != outcomes[1]:
        changed = sorted({name for name, _ in outcomes[0][0].items() ^ outcomes[1][0].items()})
        raise Violation("a second call changes the files", ", ".join(changed) or "in the returned folder", prepare)


def _digests(folder: Path) -> dict[str, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).digest() for path in files}


@contract("loads", remedy="Mend the line that the traceback names.", after=("registry", "processor-files"))
def loads(subject: Subject) -> None:
    """Both sides load the checkpoint.

    On a cluster this fails only after the other models have been downloaded and placed.
    """
    for module in _loaded_modules(subject):
        if unloaded := [name for name, tensor in module.state_dict().items() if tensor.is_meta]:
            raise Violation(f"{unloaded[0]} is still on the meta device after loading")


def _loaded_modules(subject: Subject) -> list[torch.nn.Module]:
    if subject.setup.package.host == "unirl":
        from adapterkit.contracts.unirl.probes import probe_of

        runtime = probe_of(subject).runtime  # An autoregressive package has no policy.
        return [runtime.stage_module, runtime.module]
    return [subject.policy.rollout_module, subject.policy.module]
