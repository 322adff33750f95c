"""From the server's responses to a training micro-batch, padded, stripped and padded again as VeRL-Omni does."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch.nn.functional import pad
from verl.utils import tensordict_utils as tu

from adapterkit.hosts.policy import TransportError
from adapterkit.records import Sampling

EMBEDDINGS = ("prompt_embeds", "negative_prompt_embeds")
PADDED = (*EMBEDDINGS, *(f"{key}_mask" for key in EMBEDDINGS))
VAE_SCALE_FACTOR = 8

Fields = dict[str, Any]
"""A tensor with the samples along its first axis, or a list with an item for each sample."""


def join(samples: Sequence[Mapping[str, Any]], embedding_length: int) -> Fields:
    fields: Fields = {}
    for key in dict.fromkeys(key for sample in samples for key in sample):
        values: list[Any] = [sample.get(key) for sample in samples]
        if isinstance(values[0], torch.Tensor):
            fields[key] = stack(key, [_padded(key, v, embedding_length) if key in PADDED else v for v in values])
        else:
            fields[key] = values
    for key in ("all_latents", "all_timesteps"):
        if not isinstance(fields.get(key), torch.Tensor):
            raise TransportError(
                f"training receives no {key}: the server reads only a DiffusionOutput's trajectory_* fields and its "
                "`prompt_embeddings` and `rl` metadata. Return rollout_output(...); custom_output is dropped"
            )
    return fields


def stack(key: str, values: Sequence[Any]) -> torch.Tensor:
    if len(shapes := {tuple(getattr(value, "shape", ())) for value in values}) > 1:
        raise TransportError(f"{key} cannot be joined into a batch: the samples have shapes {sorted(shapes)}")
    return torch.stack(list(values))


def _padded(key: str, value: torch.Tensor, length: int) -> torch.Tensor:
    if value.ndim != (2 if key in EMBEDDINGS else 1):
        raise TransportError(f"{key} arrives with shape {tuple(value.shape)}: return it with a leading batch axis")
    if len(value) > length:
        raise TransportError(f"{key} has {len(value)} tokens, more than the recipe's max_prompt_embed_length {length}")
    return pad(value, (0, 0) * (value.ndim - 1) + (0, length - len(value)))


class MicroBatch:
    """Some samples on the training device, with their embeddings as the dispatcher passes them."""

    def __init__(self, fields: Fields, samples: Sequence[int], sampling: Sampling, sp_size: int, device: str) -> None:
        columns = {
            key: value[list(samples)].to(device) if isinstance(value, torch.Tensor) else [value[i] for i in samples]
            for key, value in fields.items()
        }
        self._dense: dict[str, torch.Tensor] = {}
        for key in EMBEDDINGS:
            embeds, mask = columns.get(key), columns.get(f"{key}_mask")
            if not isinstance(embeds, torch.Tensor):
                continue
            if not isinstance(mask, torch.Tensor):
                raise TransportError(f"the rollout returns {key} without {key}_mask, and training needs both")
            for name, padded in ((key, embeds), (f"{key}_mask", mask.bool())):
                rows = [row[valid] for row, valid in zip(padded, mask.bool(), strict=True)]
                columns[name] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
                longest = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
                self._dense[name] = pad(longest, (0, 0) * (longest.ndim - 2) + (0, -longest.shape[1] % sp_size))
        geometry = {"height": sampling.height, "width": sampling.width, "vae_scale_factor": VAE_SCALE_FACTOR}
        self.data: TensorDict = tu.get_tensordict(columns)
        tu.assign_non_tensor(self.data, **geometry, sp_size=sp_size)

    def embeddings(self) -> list[Any]:
        """The engine pads them anew for each step, so a hook may change them in place."""
        names = [name for key in EMBEDDINGS for name in (key, f"{key}_mask")]
        return [self._dense[name].clone() if name in self._dense else self.data.get(name, None) for name in names]
