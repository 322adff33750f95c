"""UniRL has no registry: a recipe's `_target_` strings are all that selects a package."""

from __future__ import annotations

import inspect
import pydoc
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.unirl import UNIRL
from adapterkit.contracts.unirl.probes import probe_of

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject
    from adapterkit.hosts.unirl.recipes import RecipeFile
    from adapterkit.hosts.unirl.runtime import Runtime

ALWAYS_INJECTED = {"pipeline": ["bundle"], "backend": ["bundle"], "algorithm": ["pipeline"]}
ROLES = re.compile(r"bundle|pipeline|rollout|reward|\w*backend|\w*algorithm")
"""The arguments that a trainer may add to an outer entry of its recipe."""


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
        problems = list(_target_problems(each))
        if each in own:
            problems += [*_wiring_problems(each, runtime), *_sampling_problems(each, runtime)]
            problems += layer_problems[each] if each.checkpoint in fitting or not fitting else []
        if problems:
            raise Violation(f"the recipe {each.name} does not fit the package", "\n".join(problems))


def _target_problems(recipe: RecipeFile) -> Iterator[str]:
    from hydra.utils import get_method

    for key, entry in recipe.entries.items():
        try:
            signature = inspect.signature(get_method(entry.target))
            injected = [*filter(ROLES.fullmatch, signature.parameters), *ALWAYS_INJECTED.get(key, ())]
            signature.bind(**dict.fromkeys(entry.arguments if entry.nested else entry.arguments + injected))
        except (ImportError, TypeError, ValueError) as error:
            if not _lacks_optional_library(error, entry.target):
                yield f"{key}: {entry.target}: {str(error).splitlines()[0]}"


def _lacks_optional_library(error: Exception, target: str) -> bool:
    """External engines and scorers import libraries that a base install does not have."""
    missing = error.__cause__.name if isinstance(error.__cause__, ModuleNotFoundError) else None
    return target.startswith("unirl.") and missing is not None and not missing.startswith("unirl")


def _wiring_problems(recipe: RecipeFile, runtime: Runtime) -> Iterator[str]:
    from adapterkit.hosts.unirl.runtime import TRAINABLE_ATTR

    if (name := recipe.get("algorithm.stage_attr")) and not hasattr(runtime.pipeline, name):
        yield f"algorithm.stage_attr: the pipeline has no `{name}`"
    if str(recipe.get("rollout._target_")).endswith(".TrainsideRolloutEngine"):
        names = recipe.get("rollout.stage_attrs") or ["diffusion"]
        if isinstance(names, str) or not all(hasattr(runtime.pipeline, name) for name in names):
            yield f"rollout.stage_attrs: {names!r} is not a list of the pipeline's stages"
    name = recipe.get("backend.trainable_attr") or TRAINABLE_ATTR
    if not hasattr(runtime.bundle, "trainable_module") and getattr(runtime.bundle, name, None) is not runtime.module:
        yield f"backend.trainable_attr: the bundle's `{name}` is not the module that the stage trains"
    kind, path = runtime.classes.conditions, recipe.get("algorithm.conditions_cls.path")
    if "algorithm" in recipe.entries and pydoc.locate(str(path)) is not kind:
        yield f"algorithm.conditions_cls.path: {path} is not the package's {kind.__name__}"


def _sampling_problems(recipe: RecipeFile, runtime: Runtime) -> Iterator[str]:
    from unirl.types.sampling import ARSamplingParams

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
    classes = {type(layer).__name__ for layer in runtime.module.modules()}
    blocks = recipe.get("backend.block_class_names") or []
    if isinstance(blocks, str):
        yield "backend.block_class_names: UniRL reads a string letter by letter, and shards no block. Write a list"
    else:
        yield from (f"backend.block_class_names: the model has no {name}" for name in blocks if name not in classes)
    layers = [name for name, _ in runtime.module.named_modules()]
    for key in ("backend.lora_cfg", "backend.ema_lora_cfg"):
        if lora := recipe.get(key):
            yield from (f"{key}.target_modules: no layer matches {each}" for each in _unmatched_targets(lora, layers))


def _unmatched_targets(lora: dict[str, Any], layers: list[str]) -> Iterator[str]:
    """PEFT objects only when no target at all matches."""
    import peft
    from peft.tuners.tuners_utils import check_target_module_exists
    from unirl.train.configs import LoraConfig
    from unirl.train.lora import resolve_target_modules_pattern

    targets, prefix = lora.get("target_modules", LoraConfig.target_modules), lora.get("module_prefix", "")
    for selection in [targets] if isinstance(targets, str) else ([name] for name in targets):
        pattern, _ = resolve_target_modules_pattern(target_modules=selection, module_prefix=prefix)
        config = peft.LoraConfig(target_modules=pattern)
        if pattern != "all-linear" and not any(check_target_module_exists(config, layer) for layer in layers):
            yield str(pattern)
