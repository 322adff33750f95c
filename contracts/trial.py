"""One case, run three ways on demand: rolled out, replayed, and followed by the stock pipeline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from adapterkit.calls import Call, Evaluation, evaluations, record_calls
from adapterkit.contracts.cases import Case
from adapterkit.contracts.definition import Violation
from adapterkit.contracts.reference import Reference, in_layout
from adapterkit.contracts.refusals import is_refusal
from adapterkit.contracts.sde import Step, expected_step
from adapterkit.hosts.policy import Policy, Rollout, Transition

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

TOLERANCE = 5e-5
"""In fp32, relative to the largest magnitude in a tensor."""
LOG_PROB_TOLERANCE = 1e-5
SIGMA_TOLERANCE = 2e-6


@dataclass(frozen=True)
class Replayed:
    transition: Transition
    calls: list[Call]

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        return evaluations(self.calls)


class Trial:
    def __init__(self, subject: Subject, case: Case, policy: Policy) -> None:
        self.subject, self.case, self.policy = subject, case, policy
        self.rows = (case if policy.takes_negative_prompts else case.but(negative_words=0)).rows(policy.model.recipe)
        self.sampling = case.sampling(policy.model.recipe)
        self._refusal: Exception | None = None

    @cached_property
    def _recorded_rollout(self) -> tuple[Rollout, list[Evaluation]]:
        if self._refusal:
            raise self._refusal
        try:
            with record_calls(self.policy.rollout_module) as calls:
                rollout = self.policy.roll_out(self.rows, self.case.seeds, self.sampling)
        except Exception as error:
            self._refusal = error if is_refusal(error, self.subject) else None
            raise
        return rollout, evaluations(calls)

    def roll_out(self) -> Rollout:
        """Sample, unless that is done. A check calls this where it matters when the package runs, or refuses."""
        return self._recorded_rollout[0]

    @property
    def rollout(self) -> Rollout:
        return self.roll_out()

    @property
    def rollout_evaluations(self) -> list[Evaluation]:
        return self._recorded_rollout[1]

    def stored_steps(self) -> Iterator[tuple[int, int]]:
        """Every (sample, column) of the stored window."""
        samples, columns = self.rollout.timesteps.shape
        return ((sample, column) for column in range(columns) for sample in range(samples))

    def evaluations_at(self, sample: int, column: int) -> list[Evaluation]:
        """The rollout's evaluations of one stored latent: one for each CFG branch."""
        latent = self.rollout.latents[sample, column]
        found = [each for each in self.rollout_evaluations if holds(each, latent)]
        if not found:
            raise Violation(
                "a stored latent is not one that the rollout gave to the transformer",
                f"sample {sample}, column {column} of the stored window",
                self.subject.rollout_code,
            )
        return found

    def replay(self) -> list[Replayed]:
        """As `roll_out`, for both sides."""
        return self.replays

    @cached_property
    def replays(self) -> list[Replayed]:
        """The whole batch, replayed at each column."""
        replays = []
        for column in range(self.rollout.timesteps.shape[1]):
            with torch.no_grad(), record_calls(self.policy.module) as calls:
                replays.append(Replayed(self.policy.replay(self.rollout, column), calls))
        return replays

    @cached_property
    def sigmas(self) -> torch.Tensor:
        return self.policy.sigmas(self.sampling).cpu()

    def first_step(self, sample: int) -> int:
        """Where in training's schedule the sample's window starts."""
        return int((self.sigmas[:-1] * 1000 - self.rollout.timesteps[sample, 0].cpu()).abs().argmin())

    @cached_property
    def references(self) -> list[Reference]:
        return [self.subject.stock.follow(self, sample) for sample in range(len(self.rows))]

    def expected(self, sample: int, column: int) -> Step:
        """The transition that the stock pipeline's prediction leads to, in the stock pipeline's layout."""
        index = self.first_step(sample) + column
        step = self.references[sample].steps[index]
        landed = in_layout(self.rollout.latents[sample, column + 1].cpu(), step.latent)
        kind, noise_level = self.case.sde_type, self.case.noise_level
        return expected_step(kind, noise_level, self.sigmas.tolist(), index, step.latent, step.velocity, landed)


def holds(evaluation: Evaluation, latent: torch.Tensor) -> bool:
    """Whether the latent's values are in the transformer's input, however they are arranged there."""
    given = evaluation.latent_input.float().numpy()
    values = latent.cpu().to(evaluation.latent_input.dtype).float().numpy().ravel()
    return bool((given == values[0]).any() and np.isin(values, given).all())
