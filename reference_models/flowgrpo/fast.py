"""The fast path. The package's adapters still run the loop, the CFG rule and the scheduler on both sides.

The rollout calls the training transformer in place of the engine's copy, on batches shaped as in replay. So there is
one set of weights, nothing to sync, and one set of kernels, which keeps the ratio at 1 in bf16.
"""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from adapterkit.calls import IGNORED_ARGUMENTS, Call, compare, record_calls
from adapterkit.hosts.policy import Policy
from adapterkit.records import Row
from adapterkit.reference_models.flowgrpo.answers import Answers
from adapterkit.reference_models.flowgrpo.blocks import compile_blocks
from adapterkit.reference_models.flowgrpo.lora import Lora
from adapterkit.reference_models.flowgrpo.merged import merge
from adapterkit.reference_models.flowgrpo.offload import frozen_weights, release
from adapterkit.reference_models.flowgrpo.parity import Probe
from adapterkit.reference_models.flowgrpo.rounding import output_rounding
from adapterkit.reference_models.flowgrpo.settings import Settings

SAME_SAMPLES = 1e-3
"""Given the same transformer outputs. Samples from another seed differ by about 1."""

Forward = Callable[..., Any]


def speed_up(
    policy: Policy, lora: Lora, row: Row, settings: Settings, sharded: bool, say: Callable[[str], None]
) -> bool:
    """Make each change under which the package draws the same samples. Return whether the weights are now shared."""
    engine_copy, module = policy.rollout_module, policy.module
    sampling = dataclasses.replace(settings.sampling, num_inference_steps=min(4, settings.num_inference_steps))
    probe, plain = Probe(policy, [row, row], [0, 1], sampling), Answers()
    with record_calls(engine_copy) as sampled:
        expected = probe.roll_out(engine_copy, plain.record)
    rounding = output_rounding(policy, expected)

    def departure(sampler: torch.nn.Module) -> object:
        answers = Answers(given=plain.given)
        actual = probe.roll_out(sampler, answers.repeat)
        return (
            "; ".join(answers.input_differences(rounding))
            or answers.output_difference(rounding)
            or compare("latents", expected.latents, actual.latents, SAME_SAMPLES)
        )

    def keeps_the_samples(owner: object, name: str, value: object, sampler: torch.nn.Module, otherwise: str) -> bool:
        previous = getattr(owner, name)
        setattr(owner, name, value)
        try:
            fault = departure(sampler)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            fault = repr(error)
        if fault:
            setattr(owner, name, previous)
            say(f"{otherwise}, since the rollout fails the faster way ({fault!s:.200})")
        return not fault

    shared = engine_copy is module
    if not shared:
        with record_calls(module) as replayed, torch.no_grad():
            policy.replay(expected, 0, samples=[0])
        doubled = _doubled(sampled[0], replayed[0])
        # With gradients on, compiled code is training's own, and rounds as that does.
        forward = _calling(module, replayed[0], policy.setup.device, with_gradients=settings.compile and not sharded)
        alone, paired = (_like(engine_copy.forward, each) for each in (forward, _in_pairs(forward, doubled)))
        if shared := keeps_the_samples(engine_copy, "forward", alone, module, "The engine keeps its own weights"):
            release(frozen_weights(engine_copy), policy.setup.device)
        if shared and doubled:
            keeps_the_samples(engine_copy, "forward", paired, module, "Each CFG branch stays a call of its own")
    sampler = module if shared else engine_copy
    keeps_the_samples(policy, "groups_requests", True, sampler, "Each sample stays a request of its own")
    if shared and not sharded:  # Otherwise the base weights may be elsewhere between calls.
        merge(lora)
    if settings.compile:
        compile_blocks(module.train())
    return shared


def _doubled(sampled: Call, replayed: Call) -> set[str]:
    """The arguments in which one sample's replay passes both CFG branches at once, where its rollout passed one."""

    def rows(value: object) -> int | None:
        return len(value) if isinstance(value, torch.Tensor) and value.ndim else None

    given = replayed.arguments.items()
    return {name for name, value in given if rows(value) == 2 and rows(sampled.arguments.get(name)) == 1}


def _calling(module: torch.nn.Module, replayed: Call, device: str, with_gradients: bool) -> Forward:
    """Arguments get the dtypes that replay gives them: positions left as floats would be rounded to bf16."""
    dtypes = {name: value.dtype for name, value in replayed.arguments.items() if isinstance(value, torch.Tensor)}

    def forward(**arguments: Any) -> Any:
        for name in dtypes.keys() & arguments.keys():
            arguments[name] = arguments[name].to(device, dtypes[name])
        with torch.set_grad_enabled(with_gradients):
            return tree_map_only(torch.Tensor, torch.detach, module(**arguments, return_dict=False))

    return forward


def _like(original: Forward, forward: Forward) -> Forward:
    """`forward` with the signature of the engine's `original`."""
    names = inspect.signature(original).parameters

    @wraps(original)
    def by_name(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args, strict=False)), **kwargs}.items()
        return forward(**{name: value for name, value in given if name not in IGNORED_ARGUMENTS and value is not None})

    return by_name


def _in_pairs(forward: Forward, doubled: Collection[str]) -> Forward:
    """Run every two calls as one batch. The first returns an empty tensor, which the second fills."""
    waiting: list[tuple[dict[str, Any], torch.Tensor]] = []

    def paired(**arguments: Any) -> tuple[torch.Tensor]:
        if not waiting:
            waiting.append((arguments, next(arguments[name] for name in doubled).new_empty(0)))
            return (waiting[0][1],)
        first, promised = waiting.pop()
        both = {name: torch.cat([first[name], arguments[name]]) for name in doubled}
        promised.data, second = forward(**{**arguments, **both})[0].chunk(2)
        return (second,)

    return paired
