"""Precision that both sides would lose alike, so that no comparison between them shows it."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from adapterkit.calls import compare
from adapterkit.contracts.cases import SMALL
from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.properties import for_cases
from adapterkit.contracts.trial import Trial


@contract(
    "bf16-buffers",
    remedy="Load each model in its dtype, or cast only its parameters: `.to(dtype)` rounds its buffers too.",
    after=("rollout-output",),
)
@for_cases(SMALL, shrinks=False)
def bf16_buffers(trial: Trial) -> None:
    """In bf16, the rollout's models keep exact each buffer that the stock pipeline keeps in fp32.

    Rounded rotary frequencies misplace the later tokens of every prompt. Training replays those embeddings, so the
    ratio stays at 1.
    """
    half = Trial(trial.subject, trial.case, trial.subject.bf16_policy)
    trial.roll_out()
    half.roll_out()  # a package may cast as it samples
    exact, actual = _buffers(trial.policy.rollout_parts), _buffers(half.policy.rollout_parts)
    if not exact:
        raise NotApplicable("the rollout's models hold no buffers")
    differences = {name: compare(name, exact[name], actual[name], 0) for name in exact if name in actual}
    rounded = {name: difference for name, difference in differences.items() if difference}
    kept = _kept_in_fp32(trial) if rounded else set()
    for name, difference in rounded.items():
        if _role(name) in kept:
            message = f"in bf16, `{name}` is rounded, while the stock pipeline keeps it in fp32"
            raise Violation(message, str(difference), trial.subject.rollout_code)


def _buffers(parts: Mapping[str, object]) -> dict[str, torch.Tensor]:
    models = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
    named = (each for name, model in models.items() for each in model.named_buffers(name))
    return {name: buffer for name, buffer in named if buffer.is_floating_point()}


def _kept_in_fp32(trial: Trial) -> set[tuple[str, str]]:
    from adapterkit.reference_models.twins.stock import load_stock

    stock = load_stock(trial.policy.model.path, trial.policy.model.pipeline, dtype=torch.bfloat16)
    return {_role(name) for name, buffer in _buffers(stock.components).items() if buffer.dtype == torch.float32}


def _role(path: str) -> tuple[str, str]:
    """The buffer's model and its own name. A port may nest the modules between them in another way."""
    model, *_, name = path.split(".")
    return model, name
