"""An autoregressive UniRL package, on the checkpoint that is to run, and its requests."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unirl.types.primitives import Texts
from unirl.types.sample import Part, Sample
from unirl.types.sampling import ARSamplingParams

from adapterkit.errors import CannotRun
from adapterkit.hosts.policy import Setup
from adapterkit.hosts.unirl.classes import Classes, import_package
from adapterkit.hosts.unirl.family import CAUSAL_MODELS, find_model_type
from adapterkit.hosts.unirl.runtime import Runtime
from adapterkit.reference_models.twins.checkpoint import PICKLE_SUFFIXES
from adapterkit.reference_models.twins.language import (
    open_language_checkpoint,
    write_language_twin,
    write_stock_language_twin,
)

MOST_REAL_PARAMETERS = 200_000_000
"""A model up to this size runs with its own weights."""

Turns = Sequence[tuple[str, Sequence[str]]]
"""A batch of conversations: for each turn, its role and its text in every row."""


def open_language_model(setup: Setup) -> tuple[Runtime, str]:
    """The package on the checkpoint that runs, and that checkpoint's description."""
    classes = import_package(setup.package)
    path, description = _choose_checkpoint(setup, classes)
    return Runtime(setup, classes, path), description


def conversation_request(turns: Turns, group_size: int, **params: Any) -> Any:
    (role, texts), *later = turns
    ids = [f"row{index}" for index in range(len(texts))]
    parts = [Part.input(ids, primitives={"text": Texts(texts=list(texts))}, role=role)]
    for role, texts in later:
        parts.append(parts[-1].input_child({"text": Texts(texts=list(texts))}, role=role))
    sampling = ARSamplingParams(samples_per_prompt=group_size, **params)
    return Sample.request(*parts).fork(group_size, sampling_params=sampling)


def _choose_checkpoint(setup: Setup, classes: Classes) -> tuple[Path, str]:
    package, twin = setup.package, Path(tempfile.mkdtemp(dir=setup.workdir))
    if package.model is None:
        if (model_type := find_model_type(classes)) is None:
            raise CannotRun(
                "it loads no causal language model that transformers knows: name its checkpoint with --model"
            )
        write_stock_language_twin(model_type, twin)
        return twin, f"tiny {CAUSAL_MODELS[model_type]}"
    checkpoint = open_language_checkpoint(package.model)
    description = f"{checkpoint.model_class.__name__} from {package.model}"
    folder = Path(package.model)
    weightless = folder.is_dir() and not any(f.suffix in (".safetensors", *PICKLE_SUFFIXES) for f in folder.iterdir())
    if weightless or checkpoint.outline().num_parameters() > MOST_REAL_PARAMETERS:
        write_language_twin(checkpoint, twin)
        return twin, f"tiny twin of {description}"
    return checkpoint.with_weights(), description
