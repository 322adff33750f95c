"""Checkpoints of a family's real size, with random weights."""

import json
import subprocess
import sys

import torch
from transformers import PreTrainedModel

from adapterkit.reference_models.twins.build import write_twin
from adapterkit.reference_models.twins.checkpoint import read_checkpoint
from adapterkit.reference_models.twins.classes import import_class
from adapterkit.reference_models.twins.stored import write_family


def write_project(name, family, folder, device, text_layers=None):
    """Write the package `name` and its checkpoint under `folder`, and return the checkpoint.

    On a CPU the checkpoint is the tiny twin, which serves to try a benchmark out.
    """
    new = [sys.executable, "-m", "adapterkit", "new", name, "--like", family, "--out", folder]
    subprocess.run(new, check=True, stdout=subprocess.DEVNULL)
    path = folder / "model"
    if device == "cpu":
        write_twin(family, path, class_name=name)
        return path
    write_family(family, path)
    checkpoint = read_checkpoint(str(path))
    (path / "model_index.json").write_text(json.dumps({**checkpoint.index, "_class_name": name}))
    torch.manual_seed(0)
    for component in checkpoint.models.values():
        if text_layers and "text_config" in component.config:
            component.config["text_config"]["num_hidden_layers"] = text_layers
        _build(component, device).save_pretrained(component.folder, max_shard_size="5GB")
        torch.cuda.empty_cache()
    return path


def _build(component, device):
    model_class = import_class(component.library, component.class_name)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(device):
            if issubclass(model_class, PreTrainedModel):
                return model_class(model_class.config_class.from_dict(component.config))
            return model_class.from_config(component.config)
    finally:
        torch.set_default_dtype(torch.float32)
