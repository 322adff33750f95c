"""The package under test, with everything that contracts share about it. Nothing loads before it is asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from adapterkit import hosts
from adapterkit.contracts import cases
from adapterkit.contracts.acceptance import Acceptance
from adapterkit.contracts.cases import Case
from adapterkit.contracts.definition import NotApplicable
from adapterkit.contracts.stock import Stock
from adapterkit.contracts.trial import Trial
from adapterkit.hosts.policy import NotDiffusion, Policy, Setup
from adapterkit.reference_models.twins.classes import import_class

if TYPE_CHECKING:
    from adapterkit.hosts.verl_omni.policy import VerlOmniPolicy


class Subject:
    def __init__(
        self,
        setup: Setup,
        seed: int = 0,
        examples: int = cases.DEFAULT_EXAMPLES,
        case: str | None = None,
        data: Path | None = None,
    ) -> None:
        self.setup, self.seed, self.examples, self.data = setup, seed, examples, data
        self.only_case = None if case is None else Case.parse(case)
        self.description: str | None = None
        self.keys: set[tuple[str, str]] = set()
        self.refused: list[str] = []
        """A line for each thing that the package refused while the current contract ran. The report lists them."""
        self.report_progress: Callable[[str], None] = lambda note: None
        """Call it as long work moves on, with a note such as "row 7 of 900". The time limit then starts again."""
        self.stock = Stock(self)
        self.acceptance = Acceptance(self)
        self.shrunk = 0
        self.glancing = False
        self._policy: Policy | None = None
        self._trials: dict[Case, Trial] = {}
        # TF32 convolutions would round a GPU's fp32 comparisons to three digits.
        torch.backends.cudnn.allow_tf32 = False

    def load(self) -> Policy:
        self._policy = self._policy or self.open_policy()
        return self._policy

    @property
    def policy(self) -> Policy:
        """In fp32 and with its own weights. A contract that changes weights opens another."""
        return self.load()

    @cached_property
    def bf16_policy(self) -> Policy:
        return self.open_policy(precision="bf16")

    def open_policy(self, **changes: Any) -> Policy:
        try:
            policy = hosts.open_policy(dataclasses.replace(self.setup, **changes))
        except NotDiffusion as error:
            raise NotApplicable(str(error)) from None
        self.description = f"host {policy.host} | {policy.model.description}"
        return policy

    @property
    def verl(self) -> VerlOmniPolicy:
        """The policy, for contracts that hold on VeRL-Omni alone."""
        return cast("VerlOmniPolicy", self.policy)

    @property
    def cases(self) -> list[Case]:
        return [*cases.COVERING[: cases.GLANCED]] if self.glancing else [*cases.COVERING, *self.drawn_cases]

    @cached_property
    def drawn_cases(self) -> list[Case]:
        return cases.drawn(self.seed, self.examples)

    def trial(self, case: Case) -> Trial:
        self.report_progress(f"{len(self._trials)} cases tried")
        if case not in self._trials:
            self._trials[case] = Trial(self, case, self.policy)
        return self._trials[case]

    def needs_images(self) -> None:
        if not self.policy.model.recipe.max_images:
            raise NotApplicable("the model takes no condition image")

    @property
    def inherited_modules(self) -> set[str]:
        """The modules of the port and of the other classes that the package builds on."""
        if self._policy is None:
            return set()
        if self.setup.package.host == "unirl":
            classes = [self.rollout_code, import_class(*self._policy.model.pipeline.split(":"))]
        else:
            classes = [self.verl.rollout_adapter, self.verl.training_adapter]
        bases = (base for each in classes if each for base in each.__mro__)
        return {base.__module__ for base in bases if not base.__module__.startswith("torch.")}

    @property
    def rollout_code(self) -> type | None:
        return getattr(self.policy, "rollout_adapter", None)

    def training_code(self, hook: str) -> Callable[..., object] | None:
        return getattr(getattr(self.policy, "training_adapter", None), hook, None)
