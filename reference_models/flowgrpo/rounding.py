"""Tell bf16's rounding from a fault."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from adapterkit.calls import Evaluation, compare, evaluations, record_calls
from adapterkit.hosts.policy import Policy, Rollout

EXACT = 1e-5
"""What single precision may be off by, as a share of a tensor's largest value."""
BF16_SPACING = torch.finfo(torch.bfloat16).eps
INPUT_ROUNDING = 1.5 * BF16_SPACING
"""Three roundings of half a spacing each: one side may round a value twice, where the other does so once."""
MARGIN = 3
"""A gap is a fault once it is so many times the rounding that was measured beside it."""


def differing_inputs(expected: Evaluation, actual: Evaluation) -> list[str]:
    """The arguments that both calls pass, and in which they differ by more than rounding."""
    shared = [name for name in expected.arguments if name in actual.arguments]
    return [name for name in shared if not _agree(expected.arguments[name], actual.arguments[name])]


def _agree(expected: Any, actual: Any) -> bool:
    """Each value has its own allowance, since embeddings hold outliers beside which any other value is small."""
    if not (torch.is_tensor(expected) and torch.is_tensor(actual) and expected.shape == actual.shape):
        return compare("", expected, actual, EXACT) is None
    if expected.dtype == actual.dtype and torch.equal(expected, actual):
        return True
    are_floats = expected.is_floating_point() and actual.is_floating_point()
    if not (are_floats and torch.bfloat16 in (expected.dtype, actual.dtype)):
        return compare("", expected.double(), actual.double(), EXACT) is None
    floor = EXACT * expected.abs().max().item()
    return torch.allclose(actual.float(), expected.float(), rtol=INPUT_ROUNDING, atol=floor)


def relative_gap(expected: torch.Tensor, actual: torch.Tensor) -> float:
    gap = (actual.float() - expected.float()).norm() / expected.float().norm()
    return float(gap.nan_to_num(nan=0))


def output_rounding(policy: Policy, rollout: Rollout) -> float:
    """How far rounding alone moves the transformer's output, as a share of it.

    That depends on the model's depth and weights, so it is measured: changing the last bit of the latents makes every
    layer round another way, as other kernels do.
    """
    if policy.setup.precision == "fp32":
        return 0
    gaps = []
    for column in {0, rollout.timesteps.shape[1] - 1}:
        with record_calls(policy.module) as calls, torch.no_grad():
            policy.replay(rollout, column)
        with record_calls(policy.module) as nudged, changing_latents(policy.module, _nudge), torch.no_grad():
            policy.replay(rollout, column)
        pairs = zip(evaluations(calls), evaluations(nudged), strict=True)
        gaps += [relative_gap(first.output, second.output) for first, second in pairs]
    return max(gaps, default=0)


def _nudge(latents: torch.Tensor) -> torch.Tensor:
    """Moves about half of the values to their neighbour."""
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0)).to(latents.device)
    return (latents * (1 + noise * BF16_SPACING / 2)).to(latents.dtype)


@contextmanager
def changing_latents(module: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Inside, `module` gets its first argument through `change`."""

    def hook(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (tree_map_only(torch.Tensor, change, args[0]), *args[1:]), kwargs
        name = next(iter(inspect.signature(module.forward).bind(**kwargs).arguments))
        return args, {**kwargs, name: tree_map_only(torch.Tensor, change, kwargs[name])}

    with module.register_forward_pre_hook(hook, with_kwargs=True):
        yield
