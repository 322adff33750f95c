"""Tell which model a package is for, from the classes of diffusers and transformers that it uses."""

import dataclasses
import inspect
import re

from diffusers import DiffusionPipeline
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from unirl.distributed.tensor.batch import Batch

from adapterkit.hosts.unirl.classes import Classes
from adapterkit.reference_models.twins.families import PARTS
from adapterkit.reference_models.twins.profile import stored_profiles

CAUSAL_MODELS = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
DEFAULT_MODEL_TYPE = "llama"


def find_family(classes: Classes) -> str | None:
    """The key of a stored profile, or None if the package does not settle it."""
    profiles = stored_profiles()
    pipelines = {each.__name__ for each in classes.visible if issubclass(each, DiffusionPipeline)}
    found = [key for key, profile in profiles.items() if profile.family in pipelines]
    if not pipelines:
        words = _bundle_words(classes)
        found = [key for key, profile in profiles.items() if PARTS[profile.family]["transformer"].class_name in words]
    # Families share transformers. They differ in whether they take images, and after that only in their names.
    found = [key for key in found if profiles[key].takes_images == _stores_images(classes)] or found
    named = [key for key in found if profiles[key].family.removesuffix("Pipeline") in classes.pipeline.__name__]
    return found[0] if len(found) == 1 else max(named, key=len, default=None)


def find_model_type(classes: Classes) -> str | None:
    """The causal language model, among transformers' own, that an autoregressive package can load."""
    words = _bundle_words(classes)
    loaded = [kind for kind, name in CAUSAL_MODELS.items() if name in words]
    if loaded or "AutoModelForCausalLM" not in words:
        return next(iter(loaded), None)
    stem = classes.pipeline.__name__.removesuffix("Pipeline")
    return next((kind for kind, name in CAUSAL_MODELS.items() if name == f"{stem}ForCausalLM"), DEFAULT_MODEL_TYPE)


def _bundle_words(classes: Classes) -> set[str]:
    """Bundles import inside their methods, so only their source shows which classes they load."""
    modules = {inspect.getmodule(each) for each in classes.bundle.__mro__[:-1]}
    return {word for module in modules if module for word in re.findall(r"\w+", inspect.getsource(module))}


def _stores_images(classes: Classes) -> bool:
    own = [
        each for each in classes.visible if issubclass(each, Batch) and each.__module__ == classes.conditions.__module__
    ]
    return any("image" in field.name for each in own for field in dataclasses.fields(each))
