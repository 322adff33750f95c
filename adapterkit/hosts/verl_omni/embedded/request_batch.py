"""Run several rollout requests as one batch: join their prompts, draw their SDE windows, split the result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

_BATCHED_FIELDS = ("output", "trajectory_timesteps", "trajectory_latents", "trajectory_log_probs", "trajectory_decoded")


def sample_per_sample_sde_windows(
    *,
    sde_window_size: int | None,
    sde_window_range: Sequence[int],
    num_timesteps: int,
    batch_size: int,
    generator: torch.Generator | list[torch.Generator] | None,
    device: torch.device | str,
) -> list[tuple[int, int]]:
    """Each sample's noisy steps, as `(start, stop)`. Samples that share a generator share a window."""
    if sde_window_size is None:
        return [(0, num_timesteps - 1)] * batch_size
    size, first, stop = int(sde_window_size), int(sde_window_range[0]), int(sde_window_range[1])

    def draw(source: torch.Generator | None) -> tuple[int, int]:
        start = int(torch.randint(first, stop - size + 1, (1,), generator=source, device=device))
        return start, start + size

    if not isinstance(generator, list):
        return [draw(generator)] * batch_size
    if len(generator) != batch_size:
        raise ValueError(f"{len(generator)} generators cannot draw the SDE windows of {batch_size} samples.")
    return [draw(source) for source in generator]


def _look_up(prompt: Any, aliases: Sequence[str]) -> Any:
    if not hasattr(prompt, "get"):
        return None
    additional = prompt.get("additional_information")
    places = [prompt, additional] if isinstance(additional, dict) else [prompt]
    return next((place.get(name) for name in aliases for place in places if place.get(name) is not None), None)


def _as_rows(value: Any, device: torch.device, field_name: str) -> torch.Tensor:
    tensor = torch.as_tensor(value, device=device)
    if tensor.ndim not in (1, 2):
        raise ValueError(f"{field_name} must be 1-D or 2-D, not {tuple(tensor.shape)}.")
    return tensor if tensor.ndim == 2 else tensor[None]


def collate_prompt_rows(
    prompts: list[Any],
    aliases: Sequence[str],
    default_value: Any,
    *,
    device: torch.device,
    field_name: str,
    pad_value: int = 0,
) -> tuple[torch.Tensor | None, list[int] | None]:
    """One field of every prompt, padded on the right, and its lengths. A `default_value` replaces them all."""
    if default_value is not None:
        rows = _as_rows(default_value, device, field_name)
        if len(prompts) > 1 and len(rows) != len(prompts):
            raise ValueError(f"{field_name} has {len(rows)} rows for {len(prompts)} requests.")
        return rows, [rows.shape[1]] * len(rows)
    values = [_look_up(prompt, aliases) for prompt in prompts]
    given = [_as_rows(value, device, field_name) for value in values if value is not None]
    if not given:
        return None, None
    if len(given) != len(prompts) or any(len(rows) != 1 for rows in given):
        raise ValueError(f"Every request in a batch must have one row of {field_name}, or none may.")
    padded = pad_sequence([rows[0] for rows in given], batch_first=True, padding_value=pad_value)
    return padded, [rows.shape[1] for rows in given]


def collate_prompt_mask(
    prompts: list[Any],
    aliases: Sequence[str],
    default_value: Any,
    *,
    device: torch.device,
    field_name: str,
    token_lengths: list[int] | None,
    target_seq_len: int | None,
) -> torch.Tensor | None:
    """The prompts' own masks, padded or cut to `target_seq_len`; without any, masks made from `token_lengths`."""
    mask, _ = collate_prompt_rows(prompts, aliases, default_value, device=device, field_name=field_name)
    if mask is not None:
        return mask.bool() if target_seq_len is None else pad(mask.bool(), (0, target_seq_len - mask.shape[1]))
    if token_lengths is None or target_seq_len is None:
        return None
    return torch.arange(target_seq_len, device=device) < torch.tensor(token_lengths, device=device)[:, None]


def split_diffusion_output_by_request(result: Any, req: Any, *, num_outputs_per_prompt: int) -> list[Any]:
    """One output per request. A value whose length is not the batch size goes to each of them whole."""
    total = req.num_reqs * num_outputs_per_prompt

    def share(value: Any, start: int) -> Any:
        if isinstance(value, dict):
            return {key: share(item, start) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(share(item, start) for item in value)
        has_rows = isinstance(value, list) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)
        return value[start : start + num_outputs_per_prompt] if has_rows and len(value) == total else value

    return [
        replace(
            result,
            stage_durations=dict(result.stage_durations),
            **{name: share(getattr(result, name), start) for name in _BATCHED_FIELDS},
        )
        for start in range(0, total, num_outputs_per_prompt)
    ]
