"""Give two callers of a transformer the very same outputs, so that no kernel's rounding stands between them.

The outputs are handed over in fp32, so the arithmetic that follows them is as exact in a bf16 run as in any other.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from adapterkit.calls import Evaluation, call_of, compare
from adapterkit.reference_models.flowgrpo import rounding

Answer = Callable[[Evaluation], torch.Tensor]
"""The output that a caller gets for one sample, given what it asked and what the transformer really returned."""

OUTPUT_TOLERANCE = 1e-2
"""How far apart the two transformers may be whatever their rounding. A ratio error of 1e-4 allows about as much."""
_GLANCED_VALUES = 64


def real_output(evaluation: Evaluation) -> torch.Tensor:
    return evaluation.output.float()


def random_output(size: float) -> Answer:
    """Real CFG branches are much alike, which hides how they are combined. These have nothing in common."""
    generator = torch.Generator().manual_seed(0)
    return lambda evaluation: size * torch.randn(evaluation.output.shape, generator=generator)


@dataclass
class Answers:
    """What the transformer told a first caller, for a second one to be told as well."""

    invent: Answer = real_output
    given: list[tuple[Evaluation, torch.Tensor]] = field(default_factory=list)
    repeated: list[tuple[Evaluation, Evaluation]] = field(default_factory=list)
    """Each evaluation of the second caller, after its equal of the first."""
    unknown: list[Evaluation] = field(default_factory=list)
    """What only the second caller asked."""

    def record(self, evaluation: Evaluation) -> torch.Tensor:
        if found := self._find(evaluation):  # The negative prompt may be the prompt itself.
            return found[1]
        answer = self.invent(evaluation)
        self.given.append((evaluation, answer))
        return answer

    def repeat(self, evaluation: Evaluation) -> torch.Tensor:
        found = self._find(evaluation)
        if not found:
            self.unknown.append(evaluation)
            return real_output(evaluation)
        self.repeated.append((found[0], evaluation))
        return found[1]

    def _find(self, evaluation: Evaluation) -> tuple[Evaluation, torch.Tensor] | None:
        for earlier, answer in self.given:
            if _look_alike(earlier, evaluation) and not rounding.differing_inputs(earlier, evaluation):
                return earlier, answer
        return None

    def input_differences(self, output_rounding: float) -> list[str]:
        """Where the second caller's arguments first departed from the first one's."""
        if self.unknown:
            return _described(self._closest(self.unknown[0]), self.unknown[0])
        # An argument that only one of them passes may be a default spelt out, or one that this model ignores.
        one_sided = [pair for pair in self.repeated if pair[0].arguments.keys() != pair[1].arguments.keys()]
        if _output_gap(one_sided) > max(rounding.EXACT, rounding.MARGIN * output_rounding):
            return _described(*one_sided[0])
        return []

    def output_difference(self, output_rounding: float) -> str | None:
        """How far apart the real outputs were, if rounding does not explain it."""
        gap = _output_gap(self.repeated)
        limit = max(OUTPUT_TOLERANCE, rounding.MARGIN * output_rounding)
        return f"the outputs differ by {gap:.1%}, and rounding explains up to {limit:.1%}" if gap > limit else None

    def _closest(self, evaluation: Evaluation) -> Evaluation:
        def distance(candidate: Evaluation) -> tuple[int, float]:
            comparable = candidate.output.shape == evaluation.output.shape
            gap = rounding.relative_gap(candidate.output, evaluation.output) if comparable else math.inf
            return len(rounding.differing_inputs(candidate, evaluation)), gap

        return min((earlier for earlier, _ in self.given), key=distance)


@contextmanager
def answering(module: torch.nn.Module, answer: Answer) -> Iterator[None]:
    """Inside, `module` runs as ever, but its callers get `answer` for each sample."""

    def hook(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        answers = [answer(evaluation) for evaluation in call_of(module, args, kwargs, result).evaluations()]
        output = result if torch.is_tensor(result) else result[0]
        pairs = [(output, torch.stack(answers))] if torch.is_tensor(output) else zip(output, answers, strict=True)
        replacements = {id(old): new.to(old.device, copy=True) for old, new in pairs}
        return tree_map_only(torch.Tensor, lambda old: replacements.get(id(old), old), result)

    # First in line, since a package's own hooks are among what comes after the transformer.
    with module.register_forward_hook(hook, with_kwargs=True, prepend=True):
        yield


def _look_alike(first: Evaluation, second: Evaluation) -> bool:
    """A glance at the latents rules out other samples and steps, which at real size saves minutes."""
    if first.latent_input.shape != second.latent_input.shape or first.output.shape != second.output.shape:
        return False
    stride = first.latent_input.numel() // _GLANCED_VALUES + 1
    one, other = (each.latent_input.flatten()[::stride].float() for each in (first, second))
    return bool((one - other).abs().max() <= rounding.INPUT_ROUNDING * 2 * one.abs().max())


def _output_gap(pairs: list[tuple[Evaluation, Evaluation]]) -> float:
    """The mean, since over a long run the largest rounding error grows without any fault."""
    # Where an input, such as the timestep, was rounded another way, the outputs have cause to differ.
    comparable = [(first, second) for first, second in pairs if not _rounded_apart(first, second)]
    gaps = [rounding.relative_gap(first.output, second.output) for first, second in comparable]
    return statistics.fmean(gaps) if gaps else 0


def _rounded_apart(first: Evaluation, second: Evaluation) -> bool:
    shared = first.arguments.keys() & second.arguments.keys()
    return any(compare(name, first.arguments[name], second.arguments[name], rounding.EXACT) for name in shared)


def _described(expected: Evaluation, actual: Evaluation) -> list[str]:
    names = rounding.differing_inputs(expected, actual) or sorted(expected.arguments.keys() ^ actual.arguments.keys())
    found = (compare(name, expected.arguments.get(name), actual.arguments.get(name), rounding.EXACT) for name in names)
    shapes = f"output: expected shape {tuple(expected.output.shape)}, got {tuple(actual.output.shape)}"
    return [str(difference) for difference in found if difference] or [shapes]
