"""UniRL has no registry: a recipe's `_target_` strings are all that selects a package."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.unirl import UNIRL
from adapterkit.contracts.unirl.probes import probe_of

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject
    from adapterkit.hosts.unirl.recipes import RecipeFile
    from adapterkit.hosts.unirl.runtime import Runtime

INJECTED = {
    "pipeline": ("bundle",),
    "backend": ("bundle",),
    "algorithm": ("pipeline",),
    "stack": ("fsdp_backend", "algorithm"),
}


@contract(
    "recipe",
    remedy="Mend the key that the evidence names. `pipeline._target_` must take `bundle=`, so not `from_config`.",
    after=("stage-protocol",),
    hosts=UNIRL,
)
def recipe(subject: Subject) -> None:
    """Each recipe's targets import and take their keys, and its names and settings fit this package.

    Otherwise the job fails once the cluster is up, trains fewer layers than meant, or replays with other settings.
    """
    from adapterkit.hosts.unirl.recipes import find_recipes

    package, runtime = subject.setup.package, probe_of(subject).runtime
    recipes = find_recipes(package)
    if not recipes:
        raise NotApplicable("no YAML file in the package, or under examples/ above it, names the package")
    own = [each for each in recipes if str(each.get("bundle._target_")).startswith(f"{package.module}.")]
    layer_problems = {each: list(_layer_problems(each, runtime)) for each in own}
    # One package may serve checkpoints of several architectures, and only one of those is loaded.
    fitting = {each.checkpoint for each in own if not layer_problems[each]}
    for each in recipes:
        problems = [*_target_problems(each, package.module), *(_wiring_problems(each, runtime) if each in own else ())]
        if each in own and (each.checkpoint in fitting or not fitting):
            problems += layer_problems[each]
        if problems:
            raise Violation(f"the recipe {each.name} does not fit the package", "\n".join(problems))


def _target_problems(recipe: RecipeFile, module: str) -> Iterator[str]:
    from hydra.utils import get_method

    for key, (target, arguments) in recipe.targets.items():
        try:
            signature = inspect.signature(get_method(target))
            # UniRL injects more into its own classes than this knows of.
            bind = signature.bind if target.startswith(f"{module}.") else signature.bind_partial
            bind(**dict.fromkeys([*arguments, *INJECTED.get(key, ())]))
        except (ImportError, TypeError, ValueError) as error:
            if not _lacks_optional_library(error, target):
                yield f"{key}: {target}: {str(error).splitlines()[0]}"


def _lacks_optional_library(error: Exception, target: str) -> bool:
    """External engines and scorers import libraries that a base install does not have."""
    missing = error.__cause__.name if isinstance(error.__cause__, ModuleNotFoundError) else None
    return target.startswith("unirl.") and missing is not None and not missing.startswith("unirl")


def _wiring_problems(recipe: RecipeFile, runtime: Runtime) -> Iterator[str]:
    from unirl.types.sampling import ARSamplingParams

    for key in ("algorithm.stage_attr", "rollout.stage_attrs"):
        for name in _names(recipe.get(key)):
            if not hasattr(runtime.pipeline, name):
                yield f"{key}: the pipeline has no `{name}`"
    if not hasattr(runtime.bundle, name := recipe.get("backend.trainable_attr") or "transformer"):
        yield f"backend.trainable_attr: the bundle has no `{name}`"
    kind = runtime.classes.conditions
    paths = {f"{module}.{kind.__name__}" for module in (kind.__module__, runtime.setup.package.module)}
    if (path := recipe.get("algorithm.conditions_cls.path")) and path not in paths:
        yield f"algorithm.conditions_cls: {path} is not the package's {kind.__name__}"
    sampling = recipe.get(f"sampling.{runtime.stage_attr}") or recipe.get("sampling") or {}
    if (params := recipe.get("algorithm.params")) and params != sampling:
        differing = sorted(key for key in {*params, *sampling} if params.get(key) != sampling.get(key))
        yield f"algorithm.params: differs from `sampling` in {', '.join(differing)}"
    if runtime.classes.autoregressive and sampling:
        sampled, replayed = sampling.get("temperature"), recipe.get("algorithm.sampling_temperature")
        sampled, replayed = (ARSamplingParams.temperature if each is None else each for each in (sampled, replayed))
        if sampled != replayed:
            yield f"algorithm.sampling_temperature: replays at {replayed} what was sampled at {sampled}"


def _layer_problems(recipe: RecipeFile, runtime: Runtime) -> Iterator[str]:
    layers = dict(runtime.module.named_modules())
    classes = {type(layer).__name__ for layer in layers.values()}
    for name in _names(recipe.get("backend.block_class_names")):
        if name not in classes:
            yield f"backend.block_class_names: the model has no {name}"
    targets = recipe.get("backend.lora_cfg.target_modules")
    for name in targets if isinstance(targets, list) else ():
        if not any(f".{layer}".endswith(f".{name}") for layer in layers):
            yield f"backend.lora_cfg.target_modules: no layer is named {name}"


def _names(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else value or []
