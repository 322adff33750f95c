"""One small request for each kind of package, sent straight to UniRL's engine, for contracts to vary."""

from __future__ import annotations

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from adapterkit.calls import Difference, compare
from adapterkit.contracts.cases import GUIDED, WIDE, Case
from adapterkit.contracts.definition import NotApplicable, Violation
from adapterkit.contracts.refusals import is_deliberate
from adapterkit.contracts.trial import TOLERANCE
from adapterkit.records import Sampling

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject
    from adapterkit.hosts.unirl.language import Turns
    from adapterkit.hosts.unirl.policy import UniRLPolicy
    from adapterkit.hosts.unirl.runtime import Runtime

TWO_ROWS = GUIDED.but(size=(32, 64), image_size=WIDE, prompt_words=(2, 7), steps=4, window=(2, 0, 2))
QUESTIONS = ("Why?", "Name the colour of the sky above a house, and then explain how a photo of it should look.")

AnyProbe = TypeVar("AnyProbe", bound="Probe")


class Probe(ABC):
    """Its request has two rows, with prompts of unequal length."""

    deterministic: dict[str, Any]
    """The sampling params that take all chance out of a rollout."""

    def __init__(self, subject: Subject, runtime: Runtime) -> None:
        self.subject, self.runtime = subject, runtime

    @abstractmethod
    def request(self, group_size: int = 1, **params: Any) -> Any: ...

    @abstractmethod
    def replay(self, part: Any) -> torch.Tensor:
        """The log-probabilities, shaped like `stored(part)`."""

    @abstractmethod
    def stored(self, part: Any) -> torch.Tensor: ...

    @abstractmethod
    def outcome(self, part: Any) -> torch.Tensor:
        """What was sampled in the end."""

    def on(self: AnyProbe, runtime: Runtime) -> AnyProbe:
        other = copy.copy(self)
        other.runtime = runtime
        return other

    def generate(self, request: Any, forward_batch_size: int | None = None) -> Any:
        return self.runtime.generate(request, self.subject.seed, forward_batch_size)

    def part(self, **params: Any) -> Any:
        return self.generate(self.request(**params)).parts[-1]

    @torch.no_grad()
    def replay_gap(self, part: Any) -> Difference | None:
        return compare("log_prob", self.stored(part), self.replay(part), TOLERANCE)


class DiffusionProbe(Probe):
    deterministic = {"eta": 0.0}  # noqa: RUF012

    def __init__(self, subject: Subject) -> None:
        self.policy = cast("UniRLPolicy", subject.policy)
        super().__init__(subject, self.policy.runtime)

    @cached_property
    def case(self) -> Case:
        return self.subject.acceptance.trial(TWO_ROWS).case

    def request(self, group_size: int = 1, **params: Any) -> Any:
        changed = dataclasses.replace(self.policy.params(self._configured()), samples_per_prompt=group_size, **params)
        return self.policy.request(self.case.rows(self.policy.model.recipe), changed)

    def _configured(self) -> Sampling:
        from adapterkit.hosts.unirl.policy import configure

        sampling = self.case.sampling(self.policy.model.recipe)
        configure(self.runtime, sampling)
        return sampling

    def replay_steps(self, part: Any, step_indices: list[int] | None = None) -> Any:
        from adapterkit.hosts.unirl.policy import algorithm_params

        self._configured()
        conditions, params = self.runtime.conditions(part), algorithm_params(part.sampling_params)
        return self.runtime.stage.replay(conditions, segment=part.segment, params=params, step_indices=step_indices)

    def replay(self, part: Any) -> torch.Tensor:
        return cast(torch.Tensor, self.replay_steps(part).log_probs)

    def stored(self, part: Any) -> torch.Tensor:
        return cast(torch.Tensor, part.segment.sde_logp)

    def outcome(self, part: Any) -> torch.Tensor:
        return cast(torch.Tensor, part.segment.latents[:, -1])


class LanguageProbe(Probe):
    deterministic = {"temperature": 0.0}  # noqa: RUF012

    def request(self, group_size: int = 1, turns: Turns = (("user", QUESTIONS),), **params: Any) -> Any:
        from adapterkit.hosts.unirl.language import conversation_request

        return conversation_request(
            turns, group_size, **{"temperature": 1.3, "top_p": 1, "max_new_tokens": 6, **params}
        )

    def replay(self, part: Any) -> torch.Tensor:
        conditions, temperature = self.runtime.conditions(part), part.sampling_params.temperature
        return cast(torch.Tensor, self.runtime.stage.replay(conditions, segment=part.segment, temperature=temperature))

    def stored(self, part: Any) -> torch.Tensor:
        return cast(torch.Tensor, part.segment.log_probs)

    def outcome(self, part: Any) -> torch.Tensor:
        return cast(torch.Tensor, part.segment.tokens)


@cache
def probe_of(subject: Subject) -> Probe:
    from adapterkit.hosts.unirl.classes import import_package
    from adapterkit.hosts.unirl.language import open_language_model

    if not import_package(subject.setup.package).autoregressive:
        return DiffusionProbe(subject)
    runtime, description = open_language_model(subject.setup)
    subject.description = f"host unirl | {description}"
    return LanguageProbe(subject, runtime)


def diffusion_probe(subject: Subject) -> DiffusionProbe:
    if not isinstance(probe := probe_of(subject), DiffusionProbe):
        raise NotApplicable("the package is autoregressive, not a diffusion model")
    return probe


def language_probe(subject: Subject) -> LanguageProbe:
    if not isinstance(probe := probe_of(subject), LanguageProbe):
        raise NotApplicable("the package is not autoregressive")
    return probe


def require_error(
    action: Callable[[], object], message: str, where: Callable[..., object] | type | None, missing: Iterable[str] = ()
) -> None:
    """`message` says what it means that `action` returns. A crash is no better, unless it names what is `missing`."""
    try:
        action()
    except Exception as error:
        is_clear = isinstance(error, TypeError | KeyError) and any(repr(name) in str(error) for name in missing)
        if not is_deliberate(error) and not is_clear:
            evidence = f"it only trips later, over {type(error).__name__}: {error}"
            raise Violation(message, evidence, where) from error
    else:
        raise Violation(message, where=where)


def batch_difference(name: str, expected: Any, actual: Any, tolerance: float = TOLERANCE) -> Difference | None:
    """The first field in which two of UniRL's nested batches differ."""
    wanted, found = dict(_leaves(expected, name)), dict(_leaves(actual, name))
    differences = (compare(key, wanted.get(key), found.get(key), tolerance) for key in wanted | found)
    return next(filter(None, differences), None)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{name}[{index}]")
    else:
        yield name, value
