"""Record what a transformer receives and returns, and say where two records differ.

Records are kept one sample at a time and without padding, so it does not matter whether a caller batches its samples
or its CFG branches, passes arguments by position or by name, or pads its prompts.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

MASK_SUFFIX = "_mask"
# The first says how the result is wrapped; the models work the second out from the mask.
IGNORED_ARGUMENTS = frozenset({"return_dict", "txt_seq_lens"})


@dataclass(frozen=True)
class Call:
    """One call as it was made, with every argument under its name and the latent input first."""

    arguments: dict[str, Any]
    output: Any

    def evaluations(self) -> list["Evaluation"]:
        batch = len(next(iter(self.arguments.values())))
        return [Evaluation(_sample_arguments(self.arguments, i, batch), self.output[i]) for i in range(batch)]


@dataclass(frozen=True)
class Evaluation:
    """One sample's share of a call."""

    arguments: dict[str, Any]
    output: torch.Tensor

    @property
    def latent_name(self) -> str:
        return next(iter(self.arguments))

    @property
    def latent_input(self) -> torch.Tensor:
        latent: torch.Tensor = self.arguments[self.latent_name]
        return latent


@dataclass(frozen=True)
class Difference:
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


def call_of(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Call:
    signature = inspect.signature(module.forward)
    arguments: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        is_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        arguments.update(value if is_keywords else {name: value})
    output = result if isinstance(result, torch.Tensor) else result[0]
    return Call({name: _snapshot(value) for name, value in arguments.items()}, _snapshot(output))


@contextmanager
def record_calls(module: torch.nn.Module) -> Iterator[list[Call]]:
    """Yield a list that gains a `Call` each time `module` returns."""
    calls: list[Call] = []
    with module.register_forward_hook(lambda *call: calls.append(call_of(*call)), with_kwargs=True):
        yield calls


def evaluations(calls: list[Call]) -> list[Evaluation]:
    return [evaluation for call in calls for evaluation in call.evaluations()]


def _snapshot(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    return value


def _sample_arguments(arguments: Mapping[str, Any], index: int, batch: int) -> dict[str, Any]:
    sample = {
        name: _sample_value(name, value, index, batch)
        for name, value in arguments.items()
        if name not in IGNORED_ARGUMENTS and value is not None and not (isinstance(value, Mapping) and not value)
    }
    for name in [name for name in sample if name.endswith(MASK_SUFFIX)]:
        masked = name.removesuffix(MASK_SUFFIX)
        if masked in sample and sample[masked].shape[:1] == sample[name].shape:
            sample[masked] = sample[masked][sample.pop(name).bool()]
    return sample


def _sample_value(name: str, value: Any, index: int, batch: int) -> Any:
    if isinstance(value, torch.Tensor):
        # Position ids come as (tokens, axes), shared by the batch, or as (batch, tokens, axes).
        if value.ndim == 0 or (name.endswith("_ids") and value.ndim == 2):
            return value
    elif not isinstance(value, list):
        return value
    if len(value) == batch:
        return value[index]
    return value[0] if len(value) == 1 else value


def argument_differences(expected: Evaluation, actual: Evaluation, tolerance: float) -> list[Difference]:
    """Every argument that differs, in the order of the transformer's signature."""
    names = list(dict.fromkeys([*expected.arguments, *actual.arguments]))
    one_sided = expected.arguments.keys() ^ actual.arguments.keys()
    if one_sided and compare("output", expected.output, actual.output, tolerance) is None:
        # A default spelt out, or an argument that this model ignores.
        names = [name for name in names if name not in one_sided]
    found = (compare(name, expected.arguments.get(name), actual.arguments.get(name), tolerance) for name in names)
    return [difference for difference in found if difference]


def closest(expected: Evaluation, candidates: Sequence[Evaluation], tolerance: float) -> Evaluation:
    """The candidate with the fewest differing arguments; among those, the one with the nearest output."""

    def gap(candidate: Evaluation) -> float:
        comparable = candidate.output.shape == expected.output.shape
        return (candidate.output.float() - expected.output.float()).norm().item() if comparable else math.inf

    nearest = sorted(candidates, key=gap)
    if not argument_differences(expected, nearest[0], tolerance):
        return nearest[0]
    return min(nearest, key=lambda candidate: len(argument_differences(expected, candidate, tolerance)))


def unmatched(expected: Sequence[Evaluation], actual: Sequence[Evaluation], tolerance: float) -> list[Difference]:
    """How the first of `actual` that has no equal in `expected` differs from the closest one there."""
    for evaluation in actual:
        if differences := argument_differences(closest(evaluation, expected, tolerance), evaluation, tolerance):
            return differences
    return []


def compare(name: str, expected: Any, actual: Any, tolerance: float, scale: float = 0) -> Difference | None:
    """Tensors agree within `tolerance` times the largest expected magnitude, or times `scale` if that is larger."""
    if not isinstance(expected, torch.Tensor) or not isinstance(actual, torch.Tensor):
        if isinstance(expected, torch.Tensor) or isinstance(actual, torch.Tensor) or not _equal(expected, actual):
            return Difference(name, f"expected {_describe(expected)}, got {_describe(actual)}")
        return None
    if expected.shape != actual.shape:
        return Difference(name, f"expected shape {tuple(expected.shape)}, got {tuple(actual.shape)}")
    # `torch.equal` would bring two dtypes to a common one, and in bf16 257 equals 256.
    alike = (expected.device, expected.dtype) == (actual.device, actual.dtype)
    if not expected.numel() or (alike and torch.equal(expected, actual)):
        return None
    exact = torch.complex128 if expected.is_complex() or actual.is_complex() else torch.float64
    expected, actual = expected.detach().cpu().to(exact), actual.detach().cpu().to(exact)
    error = (actual - expected).abs().nan_to_num(nan=torch.inf, posinf=torch.inf).masked_fill(actual == expected, 0)
    # The infinities of an attention mask must not widen the limit.
    limit = tolerance * max(expected.abs().nan_to_num(nan=0, posinf=0).max().item(), scale)
    wrong = ~(error <= limit)
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    zeros = "; all the wrong values are zeros" if wrong.sum() > 1 and not actual[wrong].any() else ""
    return Difference(
        name + (str(list(first)) if first else ""),
        f"expected {expected[first]:.7g}, got {actual[first]:.7g} ({int(wrong.sum())} of {wrong.numel()} values "
        f"differ, by up to {error.max():.2g}; limit {limit:.2g}{zeros})",
    )


def _equal(expected: Any, actual: Any) -> bool:
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(_equal, expected, actual))
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        return expected.keys() == actual.keys() and all(_equal(expected[key], actual[key]) for key in expected)
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        return compare("", expected, actual, 0) is None
    return bool(torch.as_tensor(expected == actual).all())


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.item():.7g}" if value.numel() == 1 else f"a tensor of shape {tuple(value.shape)}"
    return "nothing" if value is None else f"{value!r:.200}"
